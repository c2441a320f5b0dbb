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
                Some((module, name)) => filter.modules.push((module_name(module), level(name)?)),
                None if directive.starts_with("keelgram") => {
                    filter.modules.push((module_name(directive), LevelFilter::TRACE));
                }
                None => filter.default = level(directive)?,
            }
        }
        Some(filter)
    }

    pub(super) fn allows(&self, target: &str, level: Level) -> bool {
        let matching = self.modules.iter().filter_map(|(module, limit)| {
            let mut starts = target.match_indices(module.as_str()).map(|(start, _)| start);
            let start = starts.find(|&start| is_start_of_name(&target[..start]))?;
            Some((start + module.len(), *limit))
        });
        level <= matching.max_by_key(|&(end, _)| end).map_or(self.default, |(_, limit)| limit)
    }

    pub(super) fn most_verbose(&self) -> LevelFilter {
        self.modules.iter().map(|&(_, limit)| limit).fold(self.default, Ord::max)
    }
}

/// `keelgram_engine` stands for all the crates behind it.
fn module_name(given: &str) -> String {
    match given.strip_prefix("keelgram_engine") {
        Some("") => "keelgram",
        Some(rest) => rest.trim_start_matches(':'),
        None => given,
    }
    .to_owned()
}

/// Whether a name begins after `before`: `session` names `keelgram_proto::session`, and `net` names
/// `keelgram_net`.
fn is_start_of_name(before: &str) -> bool {
    before.is_empty() || before == "keelgram_" || before.ends_with("::")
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
        assert!(filter.allows("keelgram_proto::session::call", Level::TRACE));
        assert!(filter.allows("keelgram_net", Level::INFO));
        assert!(!filter.allows("keelgram_net", Level::DEBUG));
        assert!(!filter.allows("keelgram_net::link::tcp", Level::ERROR));
        assert!(!filter.allows("other::obsession", Level::WARN));
        let by_crate =
            Filter::from_directives(["keelgram_engine=info", "net=debug"].into_iter()).unwrap();
        assert!(by_crate.allows("keelgram_socket::send", Level::INFO));
        assert!(by_crate.allows("keelgram_net::host", Level::DEBUG));
        assert_eq!(filter.most_verbose(), LevelFilter::TRACE);
    }
}
