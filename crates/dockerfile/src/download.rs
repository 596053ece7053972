//! The sources of `ADD` that are URLs.

use cubelet_build::Download;
use cubelet_sandbox_core::{Error, Result};
use percent_encoding::percent_decode_str;
use url::Url;

use crate::unsupported;

pub(crate) fn is_remote(source: &str) -> bool {
    source.contains("://") || source.starts_with("git@")
}

/// Reads a URL, and the value of `--checksum`. No error shows the URL, which may hold a password.
pub(crate) fn parse(source: &str, checksum: &str) -> Result<Download> {
    let git = || unsupported("a Git repository as a source", "clone it in RUN");
    if ["git@", "git://", "ssh://"].iter().any(|start| source.starts_with(start)) {
        return Err(git());
    }
    let url = Url::parse(source)
        .map_err(|why| Error::invalid(format_args!("the URL is malformed: {why}")))?;
    if !matches!(url.scheme(), "http" | "https") {
        return Err(unsupported(format_args!("the scheme {:.80}", url.scheme()), "use https"));
    } else if url.path().ends_with(".git") {
        return Err(git());
    }
    let path = percent_decode_str(url.path()).decode_utf8_lossy();
    let name = match path.trim_end_matches('/').rsplit('/').next() {
        None | Some("" | "." | "..") => "__unnamed__",
        Some(name) => name,
    };
    let sha256 = match checksum.strip_prefix("sha256:") {
        Some(hex) if hex.len() == 64 && hex.bytes().all(|it| it.is_ascii_hexdigit()) => {
            Some(hex.to_ascii_lowercase())
        }
        _ if checksum.is_empty() => None,
        _ => return Err(Error::invalid("--checksum takes sha256: and 64 hexadecimal digits")),
    };
    Ok(Download { url: source.to_owned(), name: name.to_owned(), sha256 })
}
