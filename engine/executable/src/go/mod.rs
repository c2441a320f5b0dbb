//! Finds where a Go program makes its system calls, with no help from symbols or sections.

mod functions;
mod sites;
mod version;

use std::fmt;

pub use sites::{Site, Sites};
pub(crate) use version::BUILD_INFO_MAGIC;
use version::{KNOWN, Version};

use crate::Image;

/// Why a Go program must be left as it is.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Unknown {
    Version(String),
    FunctionTable,
    Function(&'static str),
}

impl fmt::Display for Unknown {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Version(name) => {
                let (oldest, newest) = KNOWN.into_inner();
                write!(formatter, "it was built with {name}, and only ")?;
                write!(formatter, "go1.{oldest} to go1.{newest} are known")
            }
            Self::FunctionTable => write!(formatter, "its table of functions cannot be read"),
            Self::Function(name) => write!(formatter, "its {name} is missing or has been changed"),
        }
    }
}

/// All of the program's sites or none. `None` if it is not Go, which takes no search to tell.
pub fn inspect(image: &Image<'_>) -> Option<Result<Sites, Unknown>> {
    // Go's own linker puts the build information first. Another one is used only with cgo.
    let is_go = image.data().any(|data| data.starts_with(BUILD_INFO_MAGIC))
        || image.exports(b"_cgo_topofstack");
    is_go.then(|| {
        let version = Version::of(image)?;
        let functions = functions::Table::find(image).ok_or(Unknown::FunctionTable)?;
        Sites::find(image, version, &functions)
    })
}
