//! Checks the schema against Kubernetes' list of fields, and the manual against the schema.

use std::collections::{BTreeMap, BTreeSet};

use cubelet_sandbox_core::spec::{Container, SandboxSpec};

use super::{Presence, Rule, Schema, Type, container, objects, pod};
use crate::kinds::{KINDS, UNSUPPORTED_KINDS};

/// Every shape, each once, parents first.
fn schemas() -> Vec<&'static Schema> {
    fn visit(schema: &'static Schema, all: &mut Vec<&'static Schema>) {
        if !all.iter().any(|seen| std::ptr::eq(*seen, schema)) {
            all.push(schema);
            schema.children().for_each(|(_, child)| visit(child, all));
        }
    }
    let mut all = Vec::new();
    KINDS.iter().map(|kind| kind.schema).chain([&objects::LIST]).for_each(|it| visit(it, &mut all));
    all
}

#[test]
fn the_table_has_every_field_of_kubernetes_and_only_our_own_besides() {
    let lines = include_str!("../../tests/fixtures/kubernetes-fields.txt").lines();
    let mut upstream: BTreeMap<_, _> =
        lines.filter(|line| !line.starts_with('#')).filter_map(|it| it.split_once(' ')).collect();
    let mut other_schemas = Vec::new();
    for schema in schemas() {
        let Some(fields) = upstream.remove(schema.name) else {
            let is_third_party = schema.name.contains(' ') || schema.name == "reference";
            other_schemas.extend((!is_third_party).then_some(schema.name));
            continue;
        };
        let mut theirs: BTreeSet<_> = fields.split(' ').collect();
        if KINDS.iter().any(|kind| std::ptr::eq(kind.schema, schema)) {
            theirs.extend(["apiVersion", "kind"]);
        }
        for (name, rule) in schema.rules() {
            let is_extension = matches!(rule, Rule::Honoured(Presence::Extension, _));
            assert_eq!(is_extension, !theirs.remove(name), "{}.{name}", schema.name);
        }
        assert!(theirs.is_empty(), "{} lacks {theirs:?}", schema.name);
    }
    assert!(upstream.is_empty(), "nothing leads to {upstream:?}");
    assert_eq!(
        other_schemas.join(" "),
        "limits requests network socksProxy diskIo Sandbox SandboxSpec capacity \
         PersistentVolumeSpec.hostPath \
         SandboxSet SandboxSetSpec SandboxClaim SandboxClaimSpec SandboxTemplate \
         SandboxTemplateSpec SandboxSnapshot SandboxSnapshotSpec List"
    );
}

#[test]
fn a_manifest_can_set_every_field_of_a_spec() {
    let sandbox = format!("{:#?}", SandboxSpec::default());
    let container = format!("{:#?}", Container::default());
    for (schema, model) in [(&pod::SPEC, sandbox), (&container::CONTAINER, container)] {
        let fields = model.lines().filter_map(|line| line.strip_prefix("    ")?.split_once(": "));
        let fields = Vec::from_iter(fields.filter(|(field, _)| !field.starts_with(' ')));
        assert!(fields.len() > 10, "{model}");
        for (field, _) in fields {
            let rule = schema.rules().find(|it| it.0.eq_ignore_ascii_case(&field.replace('_', "")));
            assert!(matches!(rule, Some((_, Rule::Honoured(..)))), "{} lacks {field}", schema.name);
        }
    }
}

fn code(words: &str) -> String {
    words.split_whitespace().map(|word| format!("`{word}`")).collect::<Vec<_>>().join(", ")
}

#[test]
fn the_manual_lists_exactly_the_fields_that_are_not_honoured() {
    let mut rows = Vec::new();
    for schema in schemas() {
        for field in schema.fields {
            let unless = |outcome: &str, harmless: &str| match harmless {
                "" => outcome.to_owned(),
                _ => format!("{outcome}, unless {}", code(harmless)),
            };
            let (outcome, why) = match field.rule {
                Rule::Honoured(_, Type::Enum(words, lacking)) if !lacking.is_empty() => {
                    (format!("refused if {}", code(lacking)), format!("use {}", code(words)))
                }
                Rule::Honoured(..) => continue,
                Rule::Accepted(why) => ("accepted".to_owned(), why.to_owned()),
                Rule::Warned { harmless, why } => (unless("warning", harmless), why.to_owned()),
                Rule::Replaced(_, why) => ("replaced".to_owned(), why.to_owned()),
                Rule::Refused { harmless, why } => (unless("refused", harmless), why.to_owned()),
                Rule::Unsupported(why) => ("refused".to_owned(), why.to_owned()),
            };
            rows.push(format!("| {} | {} | {outcome} | {why} |", schema.name, code(field.names)));
        }
    }
    assert_manual_has_table("| in | fields |", &rows);
}

#[test]
fn the_manual_lists_exactly_the_kinds_that_are_skipped_or_refused() {
    let rows = UNSUPPORTED_KINDS.iter().map(|other| {
        let outcome = if other.is_skipped { "skipped" } else { "refused" };
        format!("| {} | {} | {outcome} | {} |", code(other.groups), code(other.kinds), other.why)
    });
    assert_manual_has_table("| groups | kinds |", &Vec::from_iter(rows));
}

#[track_caller]
fn assert_manual_has_table(heading: &str, rows: &[String]) {
    let manual = include_str!("../../../../docs/manifests.md").lines();
    let table = manual.skip_while(|line| !line.starts_with(heading)).skip(2);
    let documented: Vec<_> = table.take_while(|line| line.starts_with('|')).collect();
    assert!(documented == rows, "the table in docs/manifests.md should be:\n{}\n", rows.join("\n"));
}
