//! Start times as an SVG bar chart.

use std::fmt::{self, Formatter};

use crate::sample::Times;

const WIDTH: f64 = 820.0;
/// Where the bars begin, and how far the longest reaches from there.
const AXIS: f64 = 310.0;
const LONGEST: f64 = 430.0;
const TOP: f64 = 48.0;
const ROW: f64 = 30.0;

pub(crate) struct Bar {
    /// It goes into the SVG as it is.
    pub(crate) title: &'static str,
    pub(crate) times: Times,
    pub(crate) is_ours: bool,
}

pub(crate) fn draw(mut bars: Vec<Bar>) -> String {
    bars.sort_by(|a, b| a.times.median().total_cmp(&b.times.median()));
    fmt::from_fn(|f| write(f, &bars)).to_string()
}

fn write(f: &mut Formatter<'_>, bars: &[Bar]) -> fmt::Result {
    let height = TOP + ROW * bars.len() as f64 + 10.0;
    let scale = LONGEST / bars.iter().map(|bar| bar.times.median()).fold(0.0, f64::max);
    writeln!(
        f,
        r##"<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {height}" font-family="sans-serif" font-size="13" fill="#1f2328">
<rect width="{WIDTH}" height="{height}" fill="#fff"/>
<text x="12" y="26" font-size="15" font-weight="bold">Running echo in a new sandbox: median time</text>"##
    )?;
    for (row, Bar { title, times, is_ours }) in bars.iter().enumerate() {
        let (top, median) = (TOP + ROW * row as f64, times.median());
        let (length, baseline) = (median * scale, top + 15.0);
        let colour = if *is_ours { "#0969da" } else { "#8c959f" };
        writeln!(
            f,
            r#"<text x="{}" y="{baseline}" text-anchor="end">{title}</text>
<rect x="{AXIS}" y="{top}" width="{length:.1}" height="20" fill="{colour}"/>
<text x="{:.1}" y="{baseline}">{median:.1} ms</text>"#,
            AXIS - 8.0,
            AXIS + length + 6.0,
        )?;
    }
    writeln!(f, "</svg>")
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    #[test]
    fn bars_are_in_proportion_with_the_shortest_first() {
        let bar = |title, seconds| Bar {
            title,
            times: Times::from_iter([Duration::from_secs(seconds)]),
            is_ours: false,
        };
        let svg = draw(vec![bar("slow", 10), bar("quick", 1)]);
        let place = |text| svg.find(text).unwrap_or_else(|| panic!("no {text} in {svg}"));
        assert!(
            [">quick<", r#"width="43.0""#, ">slow<", r#"width="430.0""#].map(place).is_sorted()
        );
    }
}
