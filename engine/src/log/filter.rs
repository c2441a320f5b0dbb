//! Which events `KEELGRAM_LOG` lets through.

use tracing::Level;
use tracing::level_filters::LevelFilter;

#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Filter {
    default: LevelFilter,
    /// Of those that match, the one that names the innermost module wins.
    modules: Vec<(String, LevelFilter)>,
}

impl Default for Filter {
    fn default() -> Self {
        Self { default: LevelFilter::WARN, modules: Vec::new() }
    }
}

impl Filter {
    /// Each directive is `LEVEL` or `MODULE=LEVEL`, in lower case.
    pub(crate) fn from_directives<'a>(directives: impl Iterator<Item = &'a str>) -> Option<Self> {
        let mut filter = Self::default();
        for directive in directives {
            match directive.split_once('=') {
                Some(("", _)) => return None,
                Some((module, name)) => filter.modules.push((module.to_owned(), level(name)?)),
                None if directive.starts_with("keelgram") => {
                    filter.modules.push((directive.to_owned(), LevelFilter::TRACE));
                }
                None => filter.default = level(directive)?,
            }
        }
        Some(filter)
    }

    pub(super) fn allows(&self, target: &str, level: Level) -> bool {
        let matching = self.modules.iter().filter_map(|(module, limit)| {
            // `session` stands for `keelgram_engine::session`.
            let mut starts = target.match_indices(module.as_str()).map(|(start, _)| start);
            let start = starts.find(|&start| start == 0 || target[..start].ends_with("::"))?;
            Some((start + module.len(), *limit))
        });
        level <= matching.max_by_key(|&(end, _)| end).map_or(self.default, |(_, limit)| limit)
    }

    pub(super) fn most_verbose(&self) -> LevelFilter {
        self.modules.iter().map(|&(_, limit)| limit).fold(self.default, Ord::max)
    }
}

fn level(name: &str) -> Option<LevelFilter> {
    match name {
        "" => None,
        "warning" => Some(LevelFilter::WARN),
        "none" => Some(LevelFilter::OFF),
        _ => name.parse().ok(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_innermost_module_wins() {
        let directives = ["session=trace", "keelgram=info", "keelgram_engine::link=off", "error"];
        let filter = Filter::from_directives(directives.into_iter()).unwrap();
        assert!(filter.allows("keelgram_engine::session::wire", Level::TRACE));
        assert!(filter.allows("keelgram_engine::net", Level::INFO));
        assert!(!filter.allows("keelgram_engine::net", Level::DEBUG));
        assert!(!filter.allows("keelgram_engine::link::tcp", Level::ERROR));
        assert!(!filter.allows("other::obsession", Level::WARN));
        assert_eq!(filter.most_verbose(), LevelFilter::TRACE);
    }
}
