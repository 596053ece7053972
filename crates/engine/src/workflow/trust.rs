//! Makes a sandbox's programs trust the egress proxy, and the operator's extra CAs.

use std::path::PathBuf;

use cubelet_sandbox_core::{
    Context, Error, Result, Sandbox,
    adapter::{Attempt, FileOperation},
    spec::{Container, SandboxSpec, Target},
    status::ContainerState,
};
use cubelet_service::BUILD_STEP;

use super::Workflows;
use crate::blocking;

const BUNDLE: &str = "/etc/cubelet/ca-bundle.crt";
const JAVA_STORE: &str = "/etc/cubelet/cacerts";
const BROWSER_POLICIES: [&str; 3] = [
    "/etc/chromium/policies/managed/cubelet.json",
    "/etc/opt/chrome/policies/managed/cubelet.json",
    "/etc/opt/chrome_for_testing/policies/managed/cubelet.json",
];
const VARIABLES: [(&str, &str); 7] = [
    ("SSL_CERT_FILE", BUNDLE),
    ("CURL_CA_BUNDLE", BUNDLE),
    ("GIT_SSL_CAINFO", BUNDLE),
    ("NODE_EXTRA_CA_CERTS", BUNDLE),
    ("PIP_CERT", BUNDLE),
    ("REQUESTS_CA_BUNDLE", BUNDLE),
    ("JDK_JAVA_OPTIONS", "-Djavax.net.ssl.trustStore=/etc/cubelet/cacerts"),
];

/// The variables that point TLS libraries to the CAs, except those that a container sets itself.
pub(crate) fn trust_variables(container: &Container) -> impl Iterator<Item = (String, String)> {
    let unset =
        VARIABLES.into_iter().filter(|(name, _)| container.env.iter().all(|own| own.name != *name));
    unset.map(|(name, value)| (name.to_owned(), value.to_owned()))
}

pub(super) fn all_paths<'a>() -> impl Iterator<Item = &'a str> {
    [BUNDLE, JAVA_STORE].into_iter().chain(BROWSER_POLICIES)
}

impl Workflows {
    pub(super) fn needs_ca_bundle(&self, spec: &SandboxSpec) -> bool {
        spec.network.trust_proxy || self.context.settings.ca_bundle.is_some()
    }

    /// The files with CAs that a sandbox's containers get.
    pub(super) fn trust_paths(&self, sandbox: &Sandbox) -> Vec<&'static str> {
        let (network, has_bundle) = (&sandbox.spec.network, self.needs_ca_bundle(&sandbox.spec));
        // The proxy may have to decrypt a browser's connection, to see past its encrypted hello.
        let rules = [&network.allow, &network.deny, &network.except].into_iter().flatten();
        let has_names = rules.into_iter().any(|rule| matches!(rule.target, Target::Name(_)));
        // A step's mount points would stay in its image.
        let is_build =
            sandbox.metadata.annotations.contains_key(BUILD_STEP) && !network.trust_proxy;
        let policies =
            BROWSER_POLICIES.into_iter().filter(|_| (has_bundle || has_names) && !is_build);
        [BUNDLE, JAVA_STORE].into_iter().filter(|_| has_bundle).chain(policies).collect()
    }

    /// The file of the host for one of [`Workflows::trust_paths`].
    pub(super) async fn trust_file(&self, path: &str) -> Result<PathBuf> {
        let files = self.context.proxy.trust_files().await?;
        Ok(match path {
            BUNDLE => files.bundle.clone(),
            JAVA_STORE => files.java_store.clone(),
            _ => files.browser_policy.clone(),
        })
    }

    /// Writes the files that an update calls for into the containers that run, which were started
    /// without them.
    pub(super) async fn add_trust(&self, before: &Sandbox, target: &Sandbox) -> Result<()> {
        let (mut paths, mounted) = (self.trust_paths(target), self.trust_paths(before));
        paths.retain(|path| !mounted.contains(path));
        let status = &target.status;
        let all = status.init_container_statuses.iter().chain(&status.container_statuses);
        for status in all.filter(|it| matches!(it.state, ContainerState::Running(_))) {
            let run = Attempt {
                sandbox: self.id,
                container: status.name.clone(),
                number: status.restart_count,
            };
            for path in &paths {
                let written = self.write_into(&run, path).await;
                if !BROWSER_POLICIES.contains(path) {
                    written.context(|| {
                        format!("cannot make container {} trust the proxy", run.container)
                    })?;
                }
            }
        }
        Ok(())
    }

    async fn write_into(&self, run: &Attempt, path: &str) -> Result<()> {
        let source = self.trust_file(path).await?;
        let content = blocking(move || std::fs::read(source).map_err(Error::from)).await?;
        let write = FileOperation::Write {
            path: path.to_owned(),
            metadata: Default::default(),
            gzip: false,
        };
        let mut call = self.class()?.guest.files(run, "0", &write).await?;
        call.send(&content).await?;
        call.flush().await?;
        call.next().await.map(drop)
    }
}
