//! The rules for one volume.

use super::{absolute_path, at_most, relative_path, within};
use crate::{
    Result,
    launch::{self, Place},
    names::{dns_label, object_name, require},
    spec::{DownwardApi, KeyFiles, Projection, SandboxSpec, Volume, VolumeSource},
    text::quoted,
};

const MAX_ITEMS: usize = 1024;
const MAX_SOURCES: usize = 64;

pub(super) fn check(spec: &SandboxSpec, volume: &Volume) -> Result<()> {
    dns_label("name", &volume.name)?;
    match &volume.source {
        VolumeSource::HostPath(host) => {
            absolute_path("hostPath.path", &host.path.to_string_lossy())
        }
        VolumeSource::EmptyDir(dir) => {
            let negative = dir.size_limit.as_ref().is_some_and(|limit| limit.is_negative());
            require(!negative, "emptyDir.sizeLimit", "it is negative")
        }
        VolumeSource::ConfigMap(files) => within("configMap", check_keys(files, "name")),
        VolumeSource::Secret(files) => within("secret", check_keys(files, "secretName")),
        VolumeSource::DownwardApi(facts) => within("downwardAPI", check_facts(spec, facts)),
        VolumeSource::Projected(projected) => {
            check_mode("projected.defaultMode", projected.default_mode)?;
            at_most("projected.sources", projected.sources.len(), MAX_SOURCES)?;
            projected.sources.iter().enumerate().try_for_each(|(index, source)| {
                let checked = match source {
                    Projection::ConfigMap(files) => within("configMap", check_keys(files, "name")),
                    Projection::Secret(files) => within("secret", check_keys(files, "name")),
                    Projection::DownwardApi(facts) => {
                        within("downwardAPI", check_facts(spec, facts))
                    }
                };
                within(format_args!("projected.sources[{index}]"), checked)
            })
        }
        VolumeSource::PersistentVolumeClaim(claim) => {
            object_name("persistentVolumeClaim.claimName", &claim.claim_name)
        }
    }
}

fn check_keys(files: &KeyFiles, name_field: &str) -> Result<()> {
    object_name(name_field, &files.name)?;
    check_mode("defaultMode", files.default_mode)?;
    at_most("items", files.items.len(), MAX_ITEMS)?;
    (files.items.iter().enumerate()).try_for_each(|(index, item)| {
        within(format_args!("items[{index}]"), check_file(&item.path, item.mode))
    })
}

fn check_facts(spec: &SandboxSpec, facts: &DownwardApi) -> Result<()> {
    check_mode("defaultMode", facts.default_mode)?;
    at_most("items", facts.items.len(), MAX_ITEMS)?;
    facts.items.iter().enumerate().try_for_each(|(index, item)| {
        let source = match (&item.field_ref, &item.resource_field_ref) {
            (Some(field), None) => within("fieldRef", launch::check_field(field, Place::File)),
            (None, Some(field)) => {
                within("resourceFieldRef", launch::check_resource(spec, field, Place::File))
            }
            _ => require(false, "fieldRef", "give either this or resourceFieldRef"),
        };
        within(format_args!("items[{index}]"), check_file(&item.path, item.mode).and(source))
    })
}

fn check_file(path: &str, mode: Option<u32>) -> Result<()> {
    relative_path("path", path)?;
    // Names that start with two dots are the volume's own, for swapping its files at once.
    let is_plain = !path.starts_with("..") && path.split('/').all(|part| !matches!(part, "" | "."));
    require(is_plain, "path", format_args!("{} is not the path of a file", quoted(path)))?;
    check_mode("mode", mode)
}

fn check_mode(field: &str, mode: Option<u32>) -> Result<()> {
    let mode = mode.unwrap_or_default();
    require(
        mode <= 0o777,
        field,
        format_args!("{mode} is above 0777; write octal with a leading 0"),
    )
}
