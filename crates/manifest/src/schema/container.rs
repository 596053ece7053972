//! The fields of a container.

use cubelet_sandbox_core::Signal;

use super::{
    INT32, INT64, PORT_NUMBER, SCHEDULING, Shape, TEXTS, Type::*, accepted, lacking, one_of,
    optional, refused, required, scalar, warned,
};

pub(super) const NO_DEVICES: &str = "a sandbox gets no devices";
pub(super) const NO_SELINUX: &str = "no SELinux label is set";
pub(super) const WINDOWS_ONLY: &str = "it is for Windows alone";
const OWN_ADDRESS: &str = "probes and hooks reach only their own sandbox";
const ONE_FILTER: &str = "every container runs under the built-in seccomp filter";
const NO_APPARMOR: &str = "no AppArmor profile is applied";

pub(super) static CONTAINER: Shape = Shape {
    name: "Container",
    fields: &[
        required("name image", Text),
        optional("imagePullPolicy", Word("IfNotPresent Always Never", "")),
        optional("command args", TEXTS),
        optional("workingDir terminationMessagePath user", Text),
        optional("terminationMessagePolicy", Word("File FallbackToLogsOnError", "")),
        optional("env", List(&Map(&VARIABLE))),
        optional("envFrom", List(&Map(&VARIABLES))),
        optional("ports", List(&Map(&PORT))),
        optional("resources", Map(&RESOURCES)),
        optional("volumeMounts", List(&Map(&MOUNT))),
        optional("securityContext", Map(&SECURITY)),
        optional("lifecycle", Map(&HOOKS)),
        optional("startupProbe readinessProbe livenessProbe", Map(&PROBE)),
        optional("restartPolicy", Word("Always", "OnFailure Never")),
        optional("stdin tty init stayUp keepFiles", Boolean),
        accepted("resizePolicy", "CPU and memory change with no restart"),
        warned("stdinOnce", "false", "standard input stays open"),
        refused("restartPolicyRules", "", "restarts follow the pod's restartPolicy"),
        refused("volumeDevices", "", NO_DEVICES),
    ],
};

static VARIABLE: Shape = Shape {
    name: "EnvVar",
    fields: &[
        required("name", Text),
        optional("value", Text),
        optional("valueFrom", Map(&VARIABLE_SOURCE)),
    ],
};

static VARIABLE_SOURCE: Shape = Shape {
    name: "EnvVarSource",
    fields: &[
        one_of("fieldRef", Map(&FIELD_REF)),
        one_of("resourceFieldRef", Map(&RESOURCE_REF)),
        one_of("configMapKeyRef secretKeyRef", Map(&KEY_REF)),
        lacking("fileKeyRef", "have the command read the file"),
    ],
};

pub(super) static FIELD_REF: Shape = Shape {
    name: "ObjectFieldSelector",
    fields: &[required("fieldPath", Text), optional("apiVersion", Word("v1", ""))],
};

pub(super) static RESOURCE_REF: Shape = Shape {
    name: "ResourceFieldSelector",
    fields: &[
        required("resource", Text),
        optional("containerName", Text),
        optional("divisor", Bound),
    ],
};

static KEY_REF: Shape = Shape {
    name: "ConfigMapKeySelector",
    fields: &[required("name key", Text), optional("optional", Boolean)],
};

static VARIABLES: Shape = Shape {
    name: "EnvFromSource",
    fields: &[optional("prefix", Text), one_of("configMapRef secretRef", Map(&OBJECT_REF))],
};

static OBJECT_REF: Shape = Shape {
    name: "ConfigMapEnvSource",
    fields: &[required("name", Text), optional("optional", Boolean)],
};

static PORT: Shape = Shape {
    name: "ContainerPort",
    fields: &[
        required("containerPort", PORT_NUMBER),
        optional("name", Text),
        optional("hostPort", PORT_NUMBER),
        optional("hostIP", Parsed(scalar::ipv4_address)),
        optional("protocol", Word("TCP UDP", "SCTP")),
    ],
};

static RESOURCES: Shape = Shape {
    name: "ResourceRequirements",
    fields: &[
        optional("limits", Map(&LIMITS)),
        optional("requests", Map(&REQUESTS)),
        refused("claims", "", NO_DEVICES),
    ],
};

static LIMITS: Shape = Shape {
    name: "limits",
    fields: &[
        optional("cpu memory ephemeral-storage", Bound),
        optional("pids", Quantity),
        refused("hugepages-* */*", "0", "a sandbox gets no huge pages or devices"),
    ],
};

static REQUESTS: Shape = Shape {
    name: "requests",
    fields: &[
        optional("cpu memory ephemeral-storage", Quantity),
        accepted("hugepages-* */*", SCHEDULING),
    ],
};

static MOUNT: Shape = Shape {
    name: "VolumeMount",
    fields: &[
        required("name mountPath", Text),
        optional("subPath", Text),
        optional("readOnly", Boolean),
        refused("subPathExpr", "", "use subPath"),
        refused("mountPropagation", "None", "mounts do not pass between a sandbox and the host"),
        refused("recursiveReadOnly", "Disabled IfPossible", "use IfPossible"),
    ],
};

static SECURITY: Shape = Shape {
    name: "SecurityContext",
    fields: &[
        optional("runAsUser runAsGroup", INT32),
        optional("runAsNonRoot allowPrivilegeEscalation readOnlyRootFilesystem", Boolean),
        optional("capabilities", Map(&CAPABILITIES)),
        optional("seccompProfile", Map(&SECCOMP)),
        optional("appArmorProfile", Map(&APPARMOR)),
        accepted("windowsOptions", WINDOWS_ONLY),
        warned("seLinuxOptions", "", NO_SELINUX),
        refused("privileged", "false", "a sandbox is never privileged; add capabilities instead"),
        refused("procMount", "Default", "/proc is always masked"),
    ],
};

static CAPABILITIES: Shape = Shape { name: "Capabilities", fields: &[optional("add drop", TEXTS)] };

pub(super) static SECCOMP: Shape = Shape {
    name: "SeccompProfile",
    fields: &[
        refused("type", "RuntimeDefault", ONE_FILTER),
        refused("localhostProfile", "", ONE_FILTER),
    ],
};

pub(super) static APPARMOR: Shape = Shape {
    name: "AppArmorProfile",
    fields: &[
        warned("type", "Unconfined", NO_APPARMOR),
        refused("localhostProfile", "", NO_APPARMOR),
    ],
};

static HOOKS: Shape = Shape {
    name: "Lifecycle",
    fields: &[
        optional("postStart preStop", Map(&HOOK)),
        optional("stopSignal", Parsed(scalar::model::<Signal>)),
    ],
};

static HOOK: Shape = Shape {
    name: "LifecycleHandler",
    fields: &[
        one_of("exec", Map(&EXEC)),
        one_of("httpGet", Map(&HTTP_GET)),
        one_of("sleep", Map(&SLEEP)),
        lacking("tcpSocket", "use exec, httpGet or sleep"),
    ],
};

static PROBE: Shape = Shape {
    name: "Probe",
    fields: &[
        one_of("exec", Map(&EXEC)),
        one_of("httpGet", Map(&HTTP_GET)),
        one_of("tcpSocket", Map(&TCP_SOCKET)),
        one_of("grpc", Map(&GRPC)),
        optional("initialDelaySeconds periodSeconds timeoutSeconds", INT32),
        optional("successThreshold failureThreshold", INT32),
        optional("terminationGracePeriodSeconds", INT64),
    ],
};

static EXEC: Shape = Shape { name: "ExecAction", fields: &[required("command", TEXTS)] };

static SLEEP: Shape = Shape { name: "SleepAction", fields: &[required("seconds", INT64)] };

static HTTP_GET: Shape = Shape {
    name: "HTTPGetAction",
    fields: &[
        required("port", Port),
        optional("path", Text),
        optional("scheme", Word("HTTP HTTPS", "")),
        optional("httpHeaders", List(&Map(&HEADER))),
        refused("host", "localhost 127.0.0.1", OWN_ADDRESS),
    ],
};

static HEADER: Shape =
    Shape { name: "HTTPHeader", fields: &[required("name", Text), optional("value", Text)] };

static TCP_SOCKET: Shape = Shape {
    name: "TCPSocketAction",
    fields: &[required("port", Port), refused("host", "localhost 127.0.0.1", OWN_ADDRESS)],
};

static GRPC: Shape = Shape {
    name: "GRPCAction",
    fields: &[required("port", PORT_NUMBER), optional("service", Text)],
};
