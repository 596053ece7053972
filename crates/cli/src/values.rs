//! The values of flags, as Docker and kubectl write them.

use std::{path::PathBuf, time::Duration};

use cubelet_gc_policy::{MAX_DURATION, parse_duration};
use cubelet_sandbox_core::{
    Error, Quantity, Result, Timestamp,
    spec::{Port, Protocol},
};

use crate::output;

/// A size in bytes. Every unit is a power of 1,024, as in Docker: `64m`, `64MB` and `64Mi` are the same.
pub(crate) fn size(text: &str) -> Result<Quantity> {
    let text = text.trim().to_ascii_uppercase();
    let (number, unit) =
        text.split_at(text.find(|c: char| !c.is_ascii_digit() && c != '.').unwrap_or(text.len()));
    let unit = unit.trim_start();
    let spelled = match unit.strip_suffix('B').unwrap_or(unit).as_bytes() {
        [] => Some(number.to_owned()),
        [prefix] | [prefix, b'I'] if b"KMGTP".contains(prefix) => {
            Some(format!("{number}{}i", char::from(*prefix)))
        }
        _ => None,
    };
    (spelled.and_then(|spelled| spelled.parse().ok()))
        .ok_or_else(|| Error::invalid("write a size like 512m, 1.5g or 64Mi"))
}

/// Seconds, or a time with units such as `1m30s`.
pub(crate) fn duration(text: &str) -> Result<Duration> {
    let parsed = match text.parse() {
        Ok(seconds) => Duration::try_from_secs_f64(seconds).ok().filter(|it| *it <= MAX_DURATION),
        Err(_) => parse_duration(text),
    };
    parsed.ok_or_else(|| Error::invalid("write a time like 30, 500ms or 1m30s, up to ten years"))
}

/// A time in whole seconds, rounded up.
pub(crate) fn seconds(text: &str) -> Result<u64> {
    duration(text).map(|time| time.as_secs_f64().ceil() as u64)
}

/// A point in time, or how long ago it was.
pub(crate) fn since(text: &str) -> Result<Timestamp> {
    let ago = |ago: Duration| {
        Timestamp::from_unix_nanos(output::now().unix_nanos() - ago.as_nanos() as i64)
    };
    (text.parse().or_else(|_| duration(text).map(ago)))
        .map_err(|_| Error::invalid("write a time like 10m or 2030-01-31T12:00:00Z"))
}

/// A count of lines; `all` or -1 is no limit.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tail(pub(crate) Option<u64>);

pub(crate) fn tail(text: &str) -> Result<Tail> {
    let count = (!matches!(text, "all" | "-1")).then(|| text.parse()).transpose();
    count.map(Tail).map_err(|_| Error::invalid("write a number of lines, or all"))
}

/// `KEY=VALUE`, or `KEY` for an empty value.
pub(crate) fn label(text: &str) -> Result<(String, String)> {
    match text.split_once('=').unwrap_or((text, "")) {
        ("", _) => Err(Error::invalid("write it as KEY=VALUE")),
        (key, value) => Ok((key.to_owned(), value.to_owned())),
    }
}

/// `[[IP:]HOST:]PORT[/tcp|/udp]`. A host port that is empty, 0 or left out is any free one.
pub(crate) fn port(text: &str) -> Result<Port> {
    let parse = || {
        let (ports, protocol) = text.split_once('/').unwrap_or((text, "tcp"));
        let protocol = [Protocol::Tcp, Protocol::Udp]
            .into_iter()
            .find(|known| protocol.eq_ignore_ascii_case(&known.to_string()))?;
        let mut parts = ports.rsplitn(3, ':');
        let inside = parts.next()?.parse().ok().filter(|port| *port != 0)?;
        let host = parts.next().filter(|host| !host.is_empty()).map_or(Ok(0), str::parse).ok()?;
        let mut port = Port::published(host, inside, protocol);
        port.host_ip = parts.next().map(str::parse).transpose().ok()?;
        Some(port)
    };
    let advice = "write it like 8080:80, 127.0.0.1:5353:53/udp or 80, with ports from 1 to 65535";
    parse().ok_or_else(|| Error::invalid(advice))
}

/// A bind mount of `-v`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) struct Bind {
    pub(crate) source: PathBuf,
    pub(crate) target: String,
    pub(crate) read_only: bool,
}

/// `SRC:DST[:ro|:rw]`. Only the source can hold a colon.
pub(crate) fn bind(text: &str) -> Result<Bind> {
    let (paths, read_only) = match text.rsplit_once(':') {
        Some((paths, "ro")) => (paths, true),
        Some((paths, "rw")) => (paths, false),
        _ => (text, false),
    };
    match paths.rsplit_once(':') {
        Some((source, target)) if !source.is_empty() && target.starts_with('/') => {
            Ok(Bind { source: source.into(), target: target.to_owned(), read_only })
        }
        _ => {
            Err(Error::invalid("write it like ./data:/data or /srv:/srv:ro, with an absolute DST"))
        }
    }
}

#[cfg(test)]
mod tests {
    use std::net::Ipv4Addr;

    use cubelet_fuzz::fuzz_text;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn sizes_mean_what_they_do_in_docker() {
        for text in ["64m", "64M", "64mb", "64MB", "64Mi", "64MiB", "64 MB", "65536k", "67108864b"]
        {
            assert_eq!(size(text).unwrap().units(), 64 << 20, "{text}");
        }
        assert_eq!(size("1.5g").unwrap().units(), 3 << 29);
        for text in ["", "m", "-1", "1x", "1ib", "1e3", "1,5g", "1.2.3m", "64mm"] {
            assert!(size(text).is_err(), "{text}");
        }
    }

    #[test]
    fn times_are_seconds_unless_they_have_units() {
        for (text, millis) in [("0", 0), ("1.5", 1500), ("500ms", 500), ("1m30s", 90_000)] {
            assert_eq!(duration(text).unwrap(), Duration::from_millis(millis));
        }
        for text in ["", "-1", "nan", "inf", "1e18", "soon", "3651d", "18446744073709551615s1000ms"]
        {
            assert!(duration(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_port_with_no_host_port_gets_a_free_one() {
        for text in ["80", "0:80", ":80", ":80/TCP"] {
            assert_eq!(port(text).unwrap(), Port::published(0, 80, Protocol::Tcp), "{text}");
        }
        for text in ["", "0", "80:", "65536", "1-2:1-2", "80/sctp", "[::1]:80:80", "1.2.3.4:80"] {
            assert!(port(text).is_err(), "{text}");
        }
    }

    #[test]
    fn a_mount_needs_a_source_and_an_absolute_target() {
        for text in ["/data", ":/x", "a:b", "/a:/b:z", "/a:ro", ""] {
            assert!(bind(text).is_err(), "{text}");
        }
    }

    #[test]
    fn fuzzed_size_flags_read_the_same_once_written() {
        fuzz_text(&["64m", "1.5 GiB", "67108864b"], |text| {
            let Ok(read) = size(text) else { return false };
            assert!(!read.is_negative());
            assert_eq!(size(&read.to_string()).unwrap().millis(), read.millis());
            true
        });
    }

    #[test]
    fn fuzzed_time_flags_are_bounded_and_read_the_same_once_written() {
        fuzz_text(&["1.5", "1h 1m30.5s", "1s1000ms", "9y", "2030-01-31T12:00:00Z"], |text| {
            let is_point = since(text).is_ok();
            if let Ok(read) = duration(text) {
                assert!(is_point && read <= MAX_DURATION);
                assert_eq!(duration(&format!("{}ns", read.as_nanos())).unwrap(), read);
            }
            is_point
        });
    }

    #[test]
    fn fuzzed_port_flags_read_the_same_once_written() {
        fuzz_text(&["80", "8080:80", "127.0.0.1:5353:53/udp", "0.0.0.0::80/TCP"], |text| {
            let Ok(read) = port(text) else { return false };
            let ip = read.host_ip.map(|ip| format!("{ip}:")).unwrap_or_default();
            let host = read.host_port.unwrap();
            let written = format!("{ip}{host}:{}/{}", read.container_port, read.protocol);
            assert_ne!(read.container_port, 0);
            assert_eq!(port(&written).unwrap(), read);
            true
        });
    }

    #[test]
    fn fuzzed_mount_flags_lose_nothing_and_have_an_absolute_target() {
        fuzz_text(&["./a:b:/data", "/srv:/srv:ro", "a:/b:rw"], |text| {
            let Ok(Bind { source, target, read_only }) = bind(text) else { return false };
            assert!(target.starts_with('/') && !source.as_os_str().is_empty());
            let mode = text.strip_prefix(&format!("{}:{target}", source.display())).unwrap();
            assert!(matches!((mode, read_only), ("" | ":rw", false) | (":ro", true)));
            true
        });
    }

    proptest! {
        #![proptest_config(cubelet_fuzz::seeded())]

        #[test]
        fn each_unit_is_a_power_of_1024(count in 0..4096_u64, power in 1..=5_usize, ending in "(i|b|iB|B)?") {
            let text = format!("{count}{}{ending}", &"kMgTp"[power - 1..power]);
            prop_assert_eq!(size(&text).unwrap().units(), count << (10 * power));
        }

        #[test]
        fn a_port_map_reads_back(ip in prop_oneof![Just(0), any::<u32>()], host: u16, inside in 1..=u16::MAX) {
            let mut expected = Port::published(host, inside, Protocol::Udp);
            let ip = *expected.host_ip.insert(Ipv4Addr::from(ip));
            prop_assert_eq!(port(&format!("{ip}:{host}:{inside}/udp")).unwrap(), expected);
        }

        #[test]
        fn a_mount_reads_back(source in "[a-z./: ]{1,9}", target in "/[a-z/ ]{0,9}", read_only: bool) {
            let text = format!("{source}:{target}{}", if read_only { ":ro" } else { "" });
            prop_assert_eq!(bind(&text).unwrap(), Bind { source: source.into(), target, read_only });
        }

        #[test]
        fn text_with_no_digit_is_no_size_time_or_port(text in "[^0-9]{0,12}") {
            prop_assert!(size(&text).is_err() && since(&text).is_err() && port(&text).is_err());
        }
    }
}
