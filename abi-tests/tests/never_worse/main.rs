//! With default settings, under load and through network faults, the library is never worse than
//! kernel UDP. The programs are `programs/workload.c`.

mod faults;
mod findings;
mod tcp_paths;

const PORTS: &str = "5000-5003";
