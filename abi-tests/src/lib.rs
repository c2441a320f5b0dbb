//! Real processes with and without the library, compared.
