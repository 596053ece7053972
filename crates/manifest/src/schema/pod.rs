//! The fields of a pod's spec.

use cubelet_sandbox_core::{Timestamp, spec::Destination};

use super::{
    INT32, INT64, SCHEDULING, Schema, TEXTS, Type,
    Type::*,
    accepted,
    container::{APPARMOR, CONTAINER, NO_DEVICES, NO_SELINUX, SECCOMP, WINDOWS_ONLY},
    extension, optional, refused, required, scalar,
    volume::VOLUME,
    warned,
};

pub(super) const TIME: Type = Parsed(scalar::model::<Timestamp>);
pub(super) const SHUTDOWN_POLICY: Type = Enum("Retain Delete Pause Hibernate", "");
const NO_ACCOUNTS: &str = "there are no service accounts";
const NODE_DNS: &str = "a sandbox uses the machine's name servers";
const NO_DOMAIN: &str = "there is no cluster domain; use hostname";

schema!(pub(super) SPEC = "PodSpec" {
    required("containers", List(&Map(&CONTAINER))),
    optional("initContainers", List(&Map(&CONTAINER))),
    optional("volumes", List(&Map(&VOLUME))),
    optional("restartPolicy", Enum("Always OnFailure Never", "")),
    optional("terminationGracePeriodSeconds activeDeadlineSeconds", INT64),
    optional("hostname runtimeClassName", Text),
    optional("hostAliases", List(&Map(&HOST_ALIAS))),
    optional("securityContext", Map(&SECURITY)),
    optional("os", Map(&OS)),
    extension("network", Map(&NETWORK)),
    extension("shmSize", Quantity),
    extension("diskIo", Map(&DISK_IO)),
    extension("shutdownTime", TIME),
    extension("shutdownPolicy", SHUTDOWN_POLICY),
    extension("snapshotName", Text),
    extension("commandEnv", TextMap),
    extension("progressDeadlineSeconds hibernateAfterIdleSeconds", INT64),
    extension("autoRemove expandVariables", Boolean),
    accepted(
        "affinity nodeName nodeSelector tolerations topologySpreadConstraints",
        SCHEDULING,
    ),
    accepted("priority priorityClassName preemptionPolicy", SCHEDULING),
    accepted("schedulerName schedulingGates overhead", SCHEDULING),
    accepted("enableServiceLinks", "there are no Services"),
    warned("serviceAccountName serviceAccount", "default", NO_ACCOUNTS),
    warned("automountServiceAccountToken", "false", NO_ACCOUNTS),
    warned("dnsPolicy", "ClusterFirst ClusterFirstWithHostNet Default", NODE_DNS),
    warned("dnsConfig", "", NODE_DNS),
    warned("subdomain hostnameOverride", "", NO_DOMAIN),
    warned("setHostnameAsFQDN", "false", NO_DOMAIN),
    warned("hostUsers", "false", "a sandbox has its own user namespace"),
    warned("imagePullSecrets", "", "pulls use the machine's registry credentials"),
    warned("readinessGates", "", "readiness depends on the containers alone"),
    warned("ephemeralContainers", "", "use exec to debug a sandbox"),
    refused(
        "hostNetwork hostPID hostIPC",
        "false",
        "a sandbox shares no namespace with the host",
    ),
    refused("shareProcessNamespace", "false", "each container has its own processes"),
    refused("resources", "", "set resources on each container"),
    refused("resourceClaims", "", NO_DEVICES),
});

schema!(HOST_ALIAS = "HostAlias" {
    required("ip", Parsed(scalar::address)), optional("hostnames", TEXTS),
});

schema!(SECURITY = "PodSecurityContext" {
    optional("runAsUser runAsGroup fsGroup", INT32),
    optional("runAsNonRoot", Boolean),
    optional("supplementalGroups", List(&INT32)),
    optional("seccompProfile", Map(&SECCOMP)),
    optional("appArmorProfile", Map(&APPARMOR)),
    accepted(
        "fsGroupChangePolicy seLinuxChangePolicy",
        "it only tunes how a volume is prepared",
    ),
    accepted("windowsOptions", WINDOWS_ONLY),
    warned("seLinuxOptions", "", NO_SELINUX),
    refused(
        "supplementalGroupsPolicy",
        "Merge",
        "a user keeps the groups that the image gives it",
    ),
    refused("sysctls", "", "kernel settings cannot be changed"),
});

schema!(OS = "PodOS" { required("name", Enum("linux", "windows")) });

schema!(DISK_IO = "diskIo" { optional("readBps writeBps readIops writeIops", Quantity) });

schema!(pub(super) NETWORK = "network" {
    optional("mode", Enum("Routed None", "")),
    optional("allow deny except", List(&Parsed(scalar::model::<Destination>))),
    optional("ingressBandwidth egressBandwidth", Quantity),
    optional("headerRules", List(&Map(&HEADER_RULE))),
    optional("secrets", List(&Map(&SECRET_RULE))),
    optional("identityTokens", TextMap),
    optional("socksProxy", Map(&SOCKS_PROXY)),
    optional("trustProxy", Boolean),
});

schema!(HEADER_RULE = "a header rule" {
    required("host", Text), required("headers", TextMap), optional("onlyIf", TextMap),
});

schema!(SECRET_RULE = "a secret of the network" { required("name host", Text), });

schema!(SOCKS_PROXY = "socksProxy" {
    required("address", Text),
    optional("username password serverName caCert", Text),
    optional("tls", Boolean),
});
