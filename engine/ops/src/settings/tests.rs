use std::collections::BTreeSet;
use std::fs;

use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;

fn valid(name: &str, value: &str) -> Settings {
    let (settings, problems) = parse([(name, value)]);
    assert_eq!(problems, [], "{name}={value}");
    settings
}

fn repository() -> &'static Path {
    Path::new(concat!(env!("CARGO_MANIFEST_DIR"), "/../.."))
}

#[test]
fn port_lists_are_read_as_people_type_them() {
    for text in [
        "5000,6000-6010",
        " 5000  6000-6010 ",
        "5000, 6000 - 6010,",
        "6000-6010\t5000\n",
        "5000,6000:6010",
        "'5000 6000 : 6010'\r",
    ] {
        let ports = valid("KEELGRAM_UDP_PORTS", text).udp_ports;
        let members: Vec<u16> = (0..=u16::MAX).filter(|&port| ports.contains(port)).collect();
        assert_eq!(members, [5000].into_iter().chain(6000..=6010).collect::<Vec<_>>());
    }
}

#[test]
fn groups_are_multicast_or_broadcast_addresses() {
    let lists = |text, address: &str| {
        valid("KEELGRAM_GROUPS", text).groups.contains(address.parse().unwrap())
    };
    for address in ["239.1.2.3", "232.9.9.9", "ff05::1", "10.0.0.255", "255.255.255.255"] {
        assert!(lists("239.1.2.3, 232.0.0.0/8 FF05::/16,10.0.0.255,255.255.255.255", address));
        assert!(lists("ALL", address) && !lists("none", address) && !lists("239.1.2.4", address));
    }
    for text in ["10.0.0.1", "10.0.0.0/24", "fd00::ff", "224.0.0.0/3", "239.1.2.3:5000"] {
        assert_eq!(parse([("KEELGRAM_GROUPS", text)]).1.len(), 1, "{text}");
    }
}

#[test]
fn quotes_around_any_value_are_not_part_of_it() {
    for (name, value) in [
        ("KEELGRAM_UDP_PORTS", "all"),
        ("KEELGRAM_LISTEN_PORTS", "6560:6599"),
        ("KEELGRAM_RAILS", "eth1 fd00::/64"),
        ("KEELGRAM_STALL_TIMEOUT", "1.5 s"),
        ("KEELGRAM_LOG", "warn,session=debug"),
        ("KEELGRAM_STATS_FILE", "/run/it's here.json"),
    ] {
        assert_ne!(valid(name, value), Settings::default());
        for quoted in [format!("\"{value}\""), format!(" ' {value} ' \r")] {
            assert_eq!(valid(name, &quoted), valid(name, value), "{name}={quoted}");
        }
    }
    assert_eq!(valid("KEELGRAM_LISTEN_PORTS", "6560:6599").listen_ports, Some(6560..=6599));
}

#[test]
fn all_leaves_out_the_discovery_port_whichever_comes_first() {
    let mut variables = [("KEELGRAM_UDP_PORTS", " ALL "), ("KEELGRAM_DISCOVERY_PORT", "7000")];
    for _ in 0..2 {
        let ports = parse(variables).0.udp_ports;
        let missing: Vec<u16> = (0..=u16::MAX).filter(|&port| !ports.contains(port)).collect();
        assert_eq!(missing, [0, 7000]);
        variables.reverse();
    }
}

#[test]
fn times_sizes_and_switches_take_their_usual_spellings() {
    for text in ["1500us", "1.5MS", "1.5 ms", "1500\u{b5}s", "0.0015s", "1500000ns"] {
        assert_eq!(valid("KEELGRAM_SPIN", text).spin, Duration::from_micros(1500));
    }
    assert_eq!(valid("KEELGRAM_STALL_TIMEOUT", "Never").stall_timeout, None);
    assert_eq!(valid("KEELGRAM_STALL_TIMEOUT", "0").stall_timeout, Some(Duration::ZERO));
    for text in ["2097152", "2m", "2 MiB", "2048K"] {
        assert_eq!(valid("KEELGRAM_INBOX_SIZE", text).inbox_bytes, 2 << 20);
    }
    assert!(!valid("KEELGRAM_FALLBACK", "No").fallback);
    assert_eq!(valid("KEELGRAM_FAMILY", "OFF").family, None);
    assert_eq!(valid("KEELGRAM_FAMILY", "30").family, Some(30));
    let links = valid("KEELGRAM_LINKS", "TCP verbs,tcp").links;
    assert_eq!(links, [LinkChoice::Tcp, LinkChoice::Verbs]);
}

#[test]
fn rails_rank_by_name_address_or_subnet() {
    let settings = valid("KEELGRAM_RAILS", "enP1s0, 10.0.2.5 fd00::/64");
    let rank = |interface, address: &str| settings.rail_rank(interface, address.parse().unwrap());
    assert_eq!(rank("enP1s0", "10.0.1.5"), Some(0));
    assert_eq!(rank("eth2", "10.0.2.5"), Some(1));
    assert_eq!(rank("eth3", "fd00::9"), Some(2));
    assert_eq!(rank("eth2", "10.0.2.6"), None);
}

#[test]
fn all_means_every_rail_and_every_peer() {
    assert_eq!(valid("KEELGRAM_RAILS", " All"), Settings::default());
    assert_eq!(valid("KEELGRAM_PEERS", "ALL"), valid("KEELGRAM_PEERS", "0.0.0.0/0 ::/0"));
}

#[test]
fn an_empty_value_means_the_default() {
    for variable in VARIABLES {
        for empty in ["  ", "\"\"", "''"] {
            assert_eq!(valid(variable.name, empty), Settings::default());
        }
    }
}

#[test]
fn a_bad_value_is_named_and_routes_nothing() {
    let cases = [
        ("KEELGRAM_UDP_PORTS", &["0", "65536", "6010-6000", "5000;6000", "5000-", ","][..]),
        ("KEELGRAM_UDP_PORTS", &["5000:", ":5000", "1:2:3", "10.0.0.1:5000", "'5000", "'"]),
        ("KEELGRAM_FAMILY", &["2", "-1", "70000", "inet"]),
        ("KEELGRAM_LINKS", &["udp", ","]),
        (
            "KEELGRAM_RAILS",
            &["10.0.0.300", "a-name-that-is-too-long", "fd00:::1", "a;b", "'a", "ib*"],
        ),
        ("KEELGRAM_PEERS", &["10.0.0.0/33", "example"]),
        ("KEELGRAM_STALL_TIMEOUT", &["2", "-1s", "off", "25h", "1e3s", "1.2.3s"]),
        ("KEELGRAM_HEARTBEAT", &["0"]),
        ("KEELGRAM_SEGMENT_SIZE", &["1", "1g", "4x"]),
        ("KEELGRAM_LOG", &["verbose", "session=", "=debug"]),
    ];
    for (name, values) in cases {
        for value in values {
            let (settings, problems) = parse([("KEELGRAM_UDP_PORTS", "all"), (name, value)]);
            assert!(settings.udp_ports.is_empty() && settings.family.is_none(), "{name}={value}");
            let [problem] = &problems[..] else { panic!("{problems:?}") };
            let start = format!("{name}=\"{value}\" is not valid: expected ");
            assert!(problem.to_string().starts_with(&start), "{problem}");
        }
    }
}

#[test]
fn an_unknown_name_suggests_the_nearest_and_changes_nothing() {
    for (typed, meant) in [
        ("KEELGRAM_UDP_PORT", "KEELGRAM_UDP_PORTS"),
        ("KEELGRAM_PORTS", "KEELGRAM_UDP_PORTS"),
        ("keelgram_links", "KEELGRAM_LINKS"),
        ("KEELGRAM_STALL", "KEELGRAM_STALL_TIMEOUT"),
        ("KEELGRAM_LOGFILE", "KEELGRAM_LOG_FILE"),
        ("KEELGRAM_LOG_LEVEL", "KEELGRAM_LOG"),
    ] {
        let (settings, problems) = parse([(typed, "1"), ("PATH", "/bin")]);
        assert_eq!(settings, Settings::default());
        assert_eq!(problems, [Problem::UnknownName { name: typed.into(), nearest: meant }]);
    }
}

#[test]
fn file_names_keep_their_case_and_take_the_pid() {
    let pattern = valid("KEELGRAM_STATS_FILE", " /Run/%p/100%-%p.json ").stats_file.unwrap();
    assert_eq!(path_for_process(&pattern, 42), Path::new("/Run/42/100%-42.json"));
    assert!(load([("KEELGRAM_LOG_FILE", "a.log")]).0.log_file.unwrap().is_absolute());
    assert_eq!(valid("KEELGRAM_LOG_FILE", "STDERR").log_file, None);
}

#[test]
fn a_key_is_read_at_load_and_an_unusable_one_routes_nothing() {
    let path = std::env::temp_dir().join(format!("keelgram-key-{}", std::process::id()));
    let load_key = |path: &Path| load([("KEELGRAM_KEY_FILE", path)]);
    fs::write(&path, "sixteen byte key\n").unwrap();
    let (settings, _) = load_key(&path);
    assert_eq!(settings.key.as_ref().unwrap().as_bytes(), b"sixteen byte key");
    assert_eq!(format!("{:?}", settings.key), "Some(Key(..))");

    fs::write(&path, "short").unwrap();
    let short = load_key(&path);
    fs::remove_file(&path).unwrap();
    for (settings, problems) in [short, load_key(&path), load_key(Path::new("/dev/zero"))] {
        assert!(matches!(problems[..], [Problem::BadKey { .. }]), "{problems:?}");
        assert_eq!(settings.family, None);
    }
}

#[test]
fn the_manual_lists_exactly_these_variables_with_their_defaults() {
    let page = fs::read_to_string(repository().join("docs/settings.md")).unwrap();
    let mut documented = BTreeSet::new();
    for row in page.lines().filter(|line| line.starts_with("| `KEELGRAM_")) {
        let cells: Vec<&str> = row.split('|').map(str::trim).collect();
        let name = cells[1].trim_matches('`');
        // A default in plain words stands for the unset variable.
        let default = cells[2].split('`').nth(1).unwrap_or_default();
        assert_eq!(valid(name, default), Settings::default(), "{name}");
        documented.insert(name);
    }
    assert_eq!(documented, VARIABLES.iter().map(|variable| variable.name).collect());
}

#[test]
fn no_page_names_a_variable_that_does_not_exist() {
    let pages = fs::read_dir(repository().join("docs")).unwrap().map(|entry| entry.unwrap().path());
    for page in pages.chain([repository().join("README.md")]) {
        let text = fs::read_to_string(&page).unwrap_or_default();
        for word in text.split(|c: char| !c.is_ascii_alphanumeric() && c != '_') {
            let is_known = VARIABLES.iter().any(|variable| variable.name == word);
            assert!(is_known || word == PREFIX || !word.starts_with(PREFIX), "{page:?}: {word}");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(1), ..ProptestConfig::default() })]

    #[test]
    fn a_port_set_holds_exactly_its_ranges(ends in prop::collection::vec((1..400u16, 0..200u16), 1..5)) {
        let ranges: Vec<_> = ends.iter().map(|&(first, more)| first..=first + more).collect();
        let text: String = ranges.iter().map(|r| format!("{}-{},", r.start(), r.end())).collect();
        let ports = valid("KEELGRAM_UDP_PORTS", &text).udp_ports;
        for port in 0..700 {
            prop_assert_eq!(ports.contains(port), ranges.iter().any(|range| range.contains(&port)));
        }
    }

    #[test]
    fn any_value_is_accepted_or_refused_in_one_line(
        index in 0..VARIABLES.len(),
        value in prop_oneof![any::<Vec<u8>>(), "[-0-9.,:/= \nkmsu]{0,12}".prop_map(String::into_bytes)],
    ) {
        let (settings, problems) = parse([(VARIABLES[index].name, OsStr::from_bytes(&value))]);
        for problem in problems {
            prop_assert!(!problem.to_string().contains(char::is_control));
            prop_assert_eq!(settings.family, None);
        }
    }
}
