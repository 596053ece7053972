//! This crate's parsers, on mutated and growing input.

use std::{collections::HashMap, fmt::Debug, fmt::Display, path::Path, str::FromStr};

use cubelet_fuzz::{assert_linear, fuzz, fuzz_text};

use crate::{
    Error, Quantity, Selector, Signal, Timestamp,
    launch::expand,
    log::{self, Channel, Entry, Rotated},
    spec::Destination,
};

/// Whether the text is a value. One that is reads the same once it has been written.
fn reads_back<T: FromStr<Err = Error> + Display + Debug + PartialEq>(text: &str) -> bool {
    match text.parse::<T>() {
        Ok(value) => assert_eq!(value.to_string().parse(), Ok(value)),
        Err(error) => assert!(error.message().len() < 1000 && !error.message().contains('\n')),
    }
    text.parse::<T>().is_ok()
}

#[test]
fn fuzzed_quantities_agree_with_floating_point() {
    fuzz_text(&["512Mi", "1.5G", "250m", "-12e6", "+.5E-2", "8Ei"], |text| {
        if let (Ok(quantity), Ok(number @ 0.0..1e12)) = (text.parse::<Quantity>(), text.parse()) {
            assert!((quantity.millis() as f64 - 1000_f64 * number).abs() < 1.5);
        }
        reads_back::<Quantity>(text)
    });
}

#[test]
fn fuzzed_selectors_read_back() {
    let seeds = ["app=web,tier!=db", "env in (dev, test),!old", "a.b/c notin (x),d==e,f"];
    // Written out, one can pass the limit that it was within.
    fuzz_text(&seeds, |text| text.len() < 2048 && reads_back::<Selector>(text));
}

#[test]
fn fuzzed_destinations_signals_and_times_read_back() {
    let seeds =
        ["10.1.0.0/16", "*.Example.com.:443", "SIGRTMIN+3", "15", "2030-01-31T12:00:00.5+01:00"];
    fuzz_text(&seeds, |text| {
        reads_back::<Destination>(text) | reads_back::<Signal>(text) | reads_back::<Timestamp>(text)
    });
}

#[test]
fn fuzzed_references_to_variables_expand_within_their_room() {
    let variables = HashMap::from([("A".to_owned(), "$(A)é".repeat(5))]);
    fuzz_text(&["x$(A)$$(A)$(B)", "$(A$(A))$"], |text| {
        let escaped = expand(&text.replace('$', "$$"), &variables, usize::MAX);
        assert_eq!(escaped.as_deref(), Some(text));
        expand(text, &variables, 100).inspect(|result| assert!(result.len() <= 100)).is_some()
    });
}

/// The bytes that a log gives back.
fn through_a_log(output: &[u8]) -> Vec<u8> {
    let mut file = Vec::new();
    log::encode(Timestamp::default(), Channel::Stdout, output, &mut file);
    let entries = file.split(|byte| *byte == b'\n').filter_map(Entry::decode);
    entries.flat_map(|entry| entry.data).collect()
}

#[test]
fn fuzzed_log_lines_and_names_read_back() {
    let seeds = [
        "2030-01-31T12:05:00.123456789Z stdout F a line",
        "2030-01-31T12:05:01Z stderr P a part",
        "0.log.20300131-120000.gz",
    ];
    fuzz(&seeds, |line| {
        assert_eq!(through_a_log(line), line);
        let live = Path::new("0.log");
        let rotated = Rotated::of(live, String::from_utf8_lossy(line).as_ref().as_ref());
        // A time saturates, at a fraction of a second, in years that no clock shows.
        if let Some(rotated) = rotated.filter(|_| line.starts_with(b"0.log.20")) {
            assert_eq!(Rotated::of(live, rotated.plain(live).as_os_str()), Some(rotated));
        }
        Entry::decode(line).is_some() || rotated.is_some()
    });
}

#[test]
fn selectors_scale_linearly() {
    let selector = |parts| vec!["a in (b,c)"; parts].join(",");
    assert_linear(30, selector, |text| text.parse::<Selector>().is_ok());
}

#[test]
fn references_that_never_close_scale_linearly() {
    let expands = |text: &String| expand(text, &HashMap::new(), usize::MAX).is_some();
    assert_linear(2000, |parts| format!("){}", "$(".repeat(parts)), expands);
}

#[test]
fn logs_scale_linearly() {
    assert_linear(500, |lines| b"a line\n".repeat(lines), |text| through_a_log(text) == *text);
}
