//! What the manual refers to exists: pages, headings, files, commands and flags.

use std::{collections::HashMap, process::Command};

use crate::support::{
    Run,
    markdown::{Page, repository},
    program,
};

const DIRECTORIES: [&str; 8] =
    ["benches/", "crates/", "deploy/", "docs/", "monitoring/", "scripts/", "templates/", "tests/"];

/// Each line of its shell blocks, and each span of code in its prose.
fn code(page: &Page) -> Vec<String> {
    let shell = page.examples.iter().filter(|it| ["sh", "console"].contains(&&*it.language));
    let spans = page.prose.split('`').skip(1).step_by(2).map(|span| span.replace('\n', " "));
    shell.flat_map(|example| example.text.lines()).map(str::to_owned).chain(spans).collect()
}

/// As GitHub makes them.
fn anchors(page: &Page) -> Vec<String> {
    let headings = page.prose.lines().filter(|line| line.starts_with('#'));
    let anchor = |heading: &str| {
        let words = heading.trim_start_matches(['#', ' ']).to_lowercase().replace(' ', "-");
        words.replace(|letter: char| !letter.is_alphanumeric() && !"-_".contains(letter), "")
    };
    headings.map(anchor).collect()
}

fn help(words: &[&str]) -> Option<String> {
    let ended = Command::new(program("cubelet")).arg("help").args(words).finish();
    (ended.code == Some(0)).then(|| ended.stdout())
}

fn subcommands(help: &str) -> Vec<&str> {
    let lines = help.lines().skip_while(|line| *line != "Commands:").skip(1);
    let lines = lines.take_while(|line| !line.is_empty()).filter(|line| !line.starts_with("   "));
    lines.filter_map(|line| line.split_whitespace().next()).filter(|it| *it != "help").collect()
}

#[test]
fn links_and_paths_lead_somewhere() {
    let mut broken = Vec::new();
    for page in Page::all() {
        let own = repository().join(&page.path);
        let targets = page.prose.split("](").skip(1).filter_map(|rest| rest.split(')').next());
        for target in targets.filter(|target| !target.contains("://")) {
            let (file, anchor) = target.split_once('#').unwrap_or((target, ""));
            let file = if file.is_empty() { own.clone() } else { own.parent().unwrap().join(file) };
            let has_anchor =
                || anchors(&Page::read(file.to_str().unwrap())).iter().any(|it| it == anchor);
            if !(file.exists() && (anchor.is_empty() || has_anchor())) {
                broken.push(format!("{}: {target}", page.path));
            }
        }
        for word in code(&page).iter().flat_map(|line| line.split_whitespace()) {
            let is_path = DIRECTORIES.iter().any(|top| word.starts_with(top))
                && !word.contains(|it: char| it.is_uppercase() || it == '*');
            if is_path && !repository().join(word).exists() {
                broken.push(format!("{}: {word}", page.path));
            }
        }
    }
    assert_eq!(broken, [""; 0]);
}

#[test]
fn the_readme_lists_every_page() {
    let readme = Page::read("README.md").prose;
    for page in Page::all().iter().filter(|page| page.path.starts_with("docs/")) {
        assert!(readme.contains(&format!("]({}) |", page.path)), "{} is not listed", page.path);
    }
}

#[test]
fn each_command_and_flag_that_is_shown_exists() {
    let (mut helps, mut unknown) = (HashMap::new(), Vec::new());
    let mut help_of =
        |words: &[&str]| helps.entry(words.join(" ")).or_insert_with(|| help(words)).clone();
    for page in Page::all() {
        for line in code(&page) {
            let words: Vec<_> = line.split_whitespace().collect();
            for call in words.split(|word| ["&&", "|", "#"].contains(word)) {
                let call = call.strip_prefix(&["$"]).unwrap_or(call);
                let call = call.strip_prefix(&["sudo"]).unwrap_or(call);
                let ["cubelet" | "target/release/cubelet", command, rest @ ..] = call else {
                    continue;
                };
                if !command.starts_with(char::is_lowercase) {
                    continue;
                }
                let mut text = help_of(&[command]);
                if let Some(inner) = rest.first()
                    && subcommands(text.as_deref().unwrap_or_default()).contains(inner)
                {
                    text = help_of(&[command, inner]);
                }
                let own = rest.iter().take_while(|word| **word != "--");
                let mut flags = own.filter(|word| word.starts_with("--"));
                let is_in = |text: &str, flag: &str| {
                    text.split([' ', ',', '[', '=', '\n'])
                        .any(|it| Some(it) == flag.split('=').next())
                };
                if !text.is_some_and(|text| flags.all(|flag| is_in(&text, flag))) {
                    unknown.push(format!("{}: {line}", page.path));
                }
            }
        }
    }
    assert_eq!(unknown, [""; 0]);
}

#[test]
fn each_command_is_in_the_table_of_commands() {
    let (help, page) = (help(&[]).unwrap(), Page::read("docs/cli.md"));
    let table = page.prose.split("\n## ").next().unwrap();
    let mut commands = subcommands(&help);
    assert!(commands.contains(&"run"), "{help}");
    commands
        .retain(|it| !table.contains(&format!("`{it} ")) && !table.contains(&format!("`{it}`")));
    assert_eq!(commands, [""; 0]);
}
