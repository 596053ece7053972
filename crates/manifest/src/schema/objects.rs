//! The fields of each kind of object.

use super::{
    Field, INT32, INT64, SERVER_SET, Shape, TEXTS, Type::*, accepted, optional, pod, refused,
    required, volume, warned,
};

pub(super) const STATUS: Field = accepted("status", SERVER_SET);
const SECRET_TYPES: &str = "Opaque kubernetes.io/tls kubernetes.io/basic-auth \
    kubernetes.io/ssh-auth kubernetes.io/dockerconfigjson kubernetes.io/dockercfg";
const PROTECTIONS: &str = "kubernetes.io/pv-protection kubernetes.io/pvc-protection";
const ONE_POD: &str = "a Sandbox is one running pod; use pause, or a Deployment";

pub(crate) static POD: Shape = kind!("Pod", &pod::SPEC);
pub(crate) static SANDBOX: Shape = kind!("Sandbox", &SANDBOX_SPEC);
pub(crate) static DEPLOYMENT: Shape = kind!("Deployment", &DEPLOYMENT_SPEC);
pub(crate) static REPLICA_SET: Shape = kind!("ReplicaSet", &REPLICA_SET_SPEC);

pub(crate) static CONFIG_MAP: Shape = Shape {
    name: "ConfigMap",
    fields: &[
        optional("apiVersion kind", Text),
        required("metadata", Map(&METADATA)),
        optional("data binaryData", TextMap),
        optional("immutable", Boolean),
    ],
};

pub(crate) static SECRET: Shape = Shape {
    name: "Secret",
    fields: &[
        optional("apiVersion kind", Text),
        required("metadata", Map(&METADATA)),
        optional("data stringData", TextMap),
        optional("immutable", Boolean),
        warned("type", SECRET_TYPES, "every Secret is plain keys and values"),
    ],
};

pub(crate) static VOLUME: Shape = Shape {
    name: "PersistentVolume",
    fields: &[
        optional("apiVersion kind", Text),
        required("metadata", Map(&METADATA)),
        optional("spec", Map(&volume::PERSISTENT_SPEC)),
        STATUS,
    ],
};

pub(crate) static CLAIM: Shape = Shape {
    name: "PersistentVolumeClaim",
    fields: &[
        optional("apiVersion kind", Text),
        required("metadata", Map(&METADATA)),
        optional("spec", Map(&volume::CLAIM_SPEC)),
        STATUS,
    ],
};

pub(crate) static NAMESPACE: Shape = Shape {
    name: "Namespace",
    fields: &[
        optional("apiVersion kind", Text),
        required("metadata", Map(&METADATA)),
        accepted("spec", "a namespace exists as soon as it is used"),
        STATUS,
    ],
};

pub(crate) static LIST: Shape = Shape {
    name: "List",
    fields: &[
        optional("apiVersion kind", Text),
        optional("items", List(&Deferred)),
        accepted("metadata", SERVER_SET),
    ],
};

pub(super) static METADATA: Shape = Shape {
    name: "ObjectMeta",
    fields: &[
        optional("name namespace", Text),
        optional("labels annotations", TextMap),
        accepted("generateName", "name is required, and beats it"),
        accepted(
            "uid resourceVersion generation selfLink managedFields ownerReferences",
            SERVER_SET,
        ),
        accepted("creationTimestamp deletionTimestamp deletionGracePeriodSeconds", SERVER_SET),
        warned("finalizers", PROTECTIONS, "nothing holds up a deletion"),
    ],
};

pub(super) static TEMPLATE: Shape = Shape {
    name: "PodTemplateSpec",
    fields: &[optional("metadata", Map(&METADATA)), required("spec", Map(&pod::SPEC))],
};

static SANDBOX_SPEC: Shape = Shape {
    name: "SandboxSpec",
    fields: &[
        required("podTemplate", Map(&TEMPLATE)),
        optional("volumeClaimTemplates", List(&Map(&CLAIM))),
        optional("shutdownTime", pod::TIME),
        optional("shutdownPolicy", pod::SHUTDOWN_POLICY),
        optional("progressDeadlineSeconds", INT64),
        optional("network", Map(&pod::NETWORK)),
        warned("service", "false", "there are no Services"),
        warned("idleLifecycle", "", "idleness is not tracked; use shutdownTime"),
        refused("replicas", "1", ONE_POD),
        refused("operatingMode", "Running", ONE_POD),
    ],
};

static DEPLOYMENT_SPEC: Shape = Shape {
    name: "DeploymentSpec",
    fields: &[
        required("selector", Map(&SELECTOR)),
        required("template", Map(&TEMPLATE)),
        optional("replicas minReadySeconds progressDeadlineSeconds", INT32),
        optional("strategy", Map(&STRATEGY)),
        accepted("revisionHistoryLimit", "no earlier template is kept"),
        refused("paused", "false", "a changed template rolls out at once"),
    ],
};

static REPLICA_SET_SPEC: Shape = Shape {
    name: "ReplicaSetSpec",
    fields: &[
        required("selector", Map(&SELECTOR)),
        required("template", Map(&TEMPLATE)),
        optional("replicas minReadySeconds", INT32),
    ],
};

pub(super) static STRATEGY: Shape = Shape {
    name: "DeploymentStrategy",
    fields: &[
        optional("type", Word("RollingUpdate Recreate", "")),
        optional("rollingUpdate", Map(&ROLLING_UPDATE)),
    ],
};

static ROLLING_UPDATE: Shape = Shape {
    name: "RollingUpdateDeployment",
    fields: &[optional("maxUnavailable maxSurge", Amount)],
};

static SELECTOR: Shape = Shape {
    name: "LabelSelector",
    fields: &[
        optional("matchLabels", TextMap),
        optional("matchExpressions", List(&Map(&REQUIREMENT))),
    ],
};

static REQUIREMENT: Shape = Shape {
    name: "LabelSelectorRequirement",
    fields: &[
        required("key", Text),
        required("operator", Word("In NotIn Exists DoesNotExist", "")),
        optional("values", TEXTS),
    ],
};
