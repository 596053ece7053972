//! Values that are written as text.

use std::collections::BTreeMap;

use cubelet_sandbox_core::{
    Quantity, Selector, Signal, Timestamp,
    log::{self, Channel, Entry},
    spec::Destination,
};
use proptest::{collection::vec, prelude::*};
use serde_json::{from_value, json};

use crate::{for_all, time, world::World};

fn quantity(text: &str) -> Quantity {
    text.parse().unwrap()
}

#[test]
fn quantities_have_the_values_that_kubernetes_gives_them() {
    for (text, millis) in [
        ("0Ki", 0),
        ("250m", 250),
        ("0.5", 500),
        (".001", 1),
        ("1.", 1000),
        ("007", 7000),
        ("1.G", 1_000_000_000_000),
        ("100.035k", 100_035_000),
        ("100.035Ki", 102_435_840),
        ("0.05Gi", 53_687_091_200),
        ("1E-3", 1),
        ("1.3E+6", 1_300_000_000),
        ("0.5e-1", 50),
        ("5n", 1),
        ("1001u", 2),
        ("0.000000000001Ki", 1),
        ("1e-999999", 1),
    ] {
        assert_eq!(quantity(text).millis(), millis, "{text}");
        assert_eq!(quantity(&format!("+{text}")), quantity(text));
        assert_eq!(quantity(&format!("-{text}")).is_negative(), millis > 0);
    }
    let most = i64::MAX as u64;
    for (text, units) in [
        ("1.5", 2),
        ("-1", 0),
        ("3Ei", 3 << 60),
        ("1E", 10_u64.pow(18)),
        ("9Ei", most),
        ("1e999999", most),
    ] {
        assert_eq!(quantity(text).units(), units, "{text}");
    }
}

#[test]
fn what_is_not_a_quantity_is_refused_with_an_example() {
    let refused = "|.|Mi|1.1.M|1+1.0M|0.1mi|.5i|-3.01e-|1e1.5| 1|1 |1K|1g|512MB|1,5|--1|١";
    for text in refused.split('|') {
        assert!(text.parse::<Quantity>().unwrap_err().message().contains("512Mi"), "{text}");
    }
}

#[test]
fn a_quantity_is_exact_and_keeps_its_spelling() {
    let suffixes = [
        ("", 1_u128),
        ("k", 1000),
        ("Ki", 1 << 10),
        ("Mi", 1 << 20),
        ("G", 1_000_000_000),
        ("e4", 10_000),
    ];
    for_all((0..100_000_u128, 0..100_000_u128, 0..suffixes.len()), |(whole, fraction, index)| {
        let (suffix, factor) = suffixes[index];
        let text = format!("{whole}.{fraction:05}{suffix}");
        let millis = ((whole * 100_000 + fraction) * factor).div_ceil(100);
        assert_eq!(u128::from(quantity(&text).millis()), millis);
        assert_eq!(json!(quantity(&text)), json!(text));
    });
    let numbers: Vec<Quantity> = from_value(json!([2, 0.25, -1, " 1Ki "])).unwrap();
    assert_eq!(numbers, ["2", "250m", "-1", "1024"].map(quantity));
}

#[test]
fn selectors_match_as_in_kubernetes() {
    let labels: BTreeMap<_, _> = from_value(json!({"app": "web", "a.io/b": ""})).unwrap();
    let matching =
        "|app|app=web| app == web |app!=db|x!=y|!x|a.io/b=|app in (db, web),!x|x notin(y)";
    let others = "x|!app|app=db|app!=web|x=|app in (db)|app notin (a,web)|app,x";
    for (texts, expected) in [(matching, true), (others, false)] {
        for text in texts.split('|') {
            let selector: Selector = text.parse().unwrap();
            assert_eq!(selector.matches(&labels), expected, "{text}");
            assert_eq!(selector.to_string().parse(), Ok(selector));
        }
    }
    for text in "=a|a,|a b|a in b|a in (b|a on (b)|!a=b|a=b=c|!".split('|') {
        assert!(text.parse::<Selector>().is_err(), "{text}");
    }
}

#[test]
fn signals_parse_by_name_and_number() {
    for (text, number) in [
        ("15", 15),
        ("term", 15),
        ("SIGWINCH", 28),
        ("SIGIOT", 6),
        ("SIGRTMIN+3", 37),
        ("RTMAX-1", 63),
    ] {
        assert_eq!(text.parse().map(Signal::number), Ok(number), "{text}");
    }
    for text in "|0|65|-9|SIG|SIGNOPE|RTMIN-1|RTMAX+1|RTMIN+2147483647".split('|') {
        assert!(text.parse::<Signal>().is_err(), "{text}");
    }
    for signal in (1..=64).map(|number| Signal::from_number(number).unwrap()) {
        assert_eq!(signal.to_string().parse(), Ok(signal));
    }
}

#[test]
fn destinations_are_normalised_and_a_mistyped_address_is_no_name() {
    for (text, normal) in [
        ("192.0.2.1", "192.0.2.1/32"),
        ("10.1.2.3/16:53", "10.1.0.0/16:53"),
        ("*.Example.COM.:443", "*.example.com:443"),
    ] {
        assert_eq!(text.parse::<Destination>().unwrap().to_string(), normal);
    }
    for text in
        "|*|a.*.b|10.0.0|10.0.0.256|10.0.0.0/33|::1|a:0|a:65536|a..b|a b|http://a".split('|')
    {
        assert!(text.parse::<Destination>().is_err(), "{text}");
    }
}

#[test]
fn whatever_text_parses_is_printed_in_a_form_that_parses_the_same() {
    fn check<T: std::str::FromStr + ToString + PartialEq + std::fmt::Debug>(text: &str) {
        if let Ok(value) = text.parse::<T>() {
            assert_eq!(value.to_string().parse().ok(), Some(value));
        }
    }
    let pieces: Vec<_> = "1|9|.|e|Ki|-|a|=|!|,| in (|)|:|*.|é|RTMIN".split('|').collect();
    for_all(vec(prop::sample::select(pieces), 0..5), |pieces| {
        let checks = [check::<Quantity>, check::<Selector>, check::<Signal>, check::<Destination>];
        checks.iter().for_each(|check| check(&pieces.concat()));
    });
    for_all(any::<i64>().prop_map(Timestamp::from_unix_nanos), |time| {
        assert_eq!(time.to_string().parse(), Ok(time));
    });
}

#[test]
fn log_lines_are_in_the_cri_format() {
    let mut file = Vec::new();
    log::encode(time(1500), Channel::Stderr, b"a b\n\nc", &mut file);
    let prefix = "1970-01-01T00:00:01.500000000Z stderr";
    assert_eq!(
        str::from_utf8(&file).unwrap(),
        format!("{prefix} F a b\n{prefix} F \n{prefix} P c\n")
    );
    for damaged in ["", "now stdout F a", prefix, &format!("{prefix} X a")] {
        assert_eq!(Entry::decode(damaged.as_bytes()), None);
    }
}

#[test]
fn a_log_gives_back_the_exact_bytes() {
    let lengths = prop_oneof![8 => 0..4_usize, 1 => log::MAX_TEXT - 1..log::MAX_TEXT + 2];
    let runs = vec((prop::sample::select(&b"\r \0\xffF"[..]), lengths, 0..3_usize), 0..4);
    for_all(runs, |runs| {
        let run = |(byte, length, newlines)| [vec![byte; length], vec![b'\n'; newlines]].concat();
        let output = runs.into_iter().map(run).collect::<Vec<_>>().concat();
        let (mut file, mut read) = (Vec::new(), Vec::new());
        log::encode(time(0), Channel::Stdout, &output, &mut file);
        for line in file.split_inclusive(|byte| *byte == b'\n') {
            let entry = Entry::decode(&line[..line.len() - 1]).unwrap();
            assert!(entry.data.len() <= log::MAX_TEXT + 1);
            read.extend(entry.data);
        }
        assert_eq!(read, output);
    });
}

#[test]
fn a_sandbox_in_json_is_shaped_as_a_pod() {
    let mut world = World::new(json!({"restartPolicy": "Always"}));
    let pod = json!(world.until(1000).exit(0, 3).until(1000).machine.sandbox());
    let (start, restart) = ("1970-01-01T00:00:00Z", "1970-01-01T00:00:01Z");
    assert_eq!(pod["metadata"]["creationTimestamp"], start);
    assert_eq!(pod["spec"]["terminationGracePeriodSeconds"], 30);
    assert_eq!(pod["status"]["phase"], "Running");
    let ready = json!({"type": "Ready", "status": "True", "lastTransitionTime": restart});
    assert_eq!(pod["status"]["conditions"][2], ready);
    let end = json!({"exitCode": 3, "reason": "Error", "startedAt": start, "finishedAt": restart});
    let container = json!({
        "name": "main", "image": "app", "imageID": "app",
        "ready": true, "started": true, "restartCount": 1,
        "state": {"running": {"startedAt": restart}}, "lastState": {"terminated": end},
    });
    assert_eq!(pod["status"]["containerStatuses"], json!([container]));
}
