//! What is wanted of one container.

use cubelet_sandbox_core::spec::{
    Capabilities, Container, EnvFrom, EnvSource, EnvVar, FieldRef, KeyRef, ObjectRef, PullPolicy,
    ResourceFieldRef, ResourceList, Resources, SecurityContext, TerminationMessagePolicy,
};

use super::{Invalid, Wire, field};
use crate::wire;

message!(
    Container,
    Container {
        name,
        image,
        image_pull_policy,
        command,
        args,
        working_dir,
        user,
        env,
        env_from,
        ports,
        resources,
        volume_mounts,
        security_context,
        lifecycle,
        startup_probe,
        readiness_probe,
        liveness_probe,
        restart_policy,
        termination_message_path,
        termination_message_policy,
        stdin,
        tty,
        init,
        stay_up,
        keep_files,
    }
);
enumeration!(PullPolicy, PullPolicy { IfNotPresent, Always, Never } default IfNotPresent);
enumeration!(
    TerminationMessagePolicy, TerminationMessagePolicy { File, FallbackToLogsOnError } default File
);
message!(Resources, Resources { limits, requests });
message!(ResourceList, ResourceList { cpu, memory, pids, ephemeral_storage });
message!(
    SecurityContext,
    SecurityContext {
        run_as_user,
        run_as_group,
        run_as_non_root,
        capabilities,
        allow_privilege_escalation,
        read_only_root_filesystem,
    }
);
message!(Capabilities, Capabilities { add, drop });

message!(EnvVar, EnvVar { name, value, value_from });
one_of!(
    EnvSource, wire::env_source::Source,
    "field_ref, resource_field_ref, config_map_key_ref, secret_key_ref"
    { FieldRef, ResourceFieldRef, ConfigMapKeyRef, SecretKeyRef }
);
wrapped!(EnvSource, EnvSource { source });
message!(FieldRef, FieldRef { field_path });
message!(ResourceFieldRef, ResourceFieldRef { container_name, resource, divisor });
message!(KeyRef, KeyRef { name, key, optional });
message!(EnvFrom, EnvFrom { prefix, config_map_ref, secret_ref });
message!(ObjectRef, ObjectRef { name, optional });
