//! The pieces that every table of the results is made of.

use std::fmt::{self, Formatter};

use crate::sample::Times;

pub(crate) fn table(f: &mut Formatter<'_>, title: &str, columns: &[&str]) -> fmt::Result {
    writeln!(f, "\n### {title}\n\n| {} |\n|{}", columns.join(" | "), " --- |".repeat(columns.len()))
}

pub(crate) fn cell(times: &Times) -> String {
    let digits = if times.median() < 1.0 { 2 } else { 1 };
    format!("{:.digits$} ({:.digits$})", times.median(), times.tail())
}
