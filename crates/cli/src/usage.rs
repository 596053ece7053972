//! `cubelet usage`.

use clap::Args;
use cubelet_service::UsageTotal;

use crate::{
    Format, Globals, Outcome,
    output::{row, table},
};

const GIB_HOUR: f64 = (1u64 << 30) as f64 * 3600.0;

#[derive(Debug, Args)]
pub(crate) struct Usage {
    /// Include every namespace
    #[arg(short = 'A', long)]
    all_namespaces: bool,
    #[command(flatten)]
    format: Format,
}

impl Usage {
    pub(crate) async fn run(self, globals: &Globals) -> Outcome {
        let namespace = globals.scope(self.all_namespaces).into();
        let totals = globals.connect().await?.usage(&namespace).await?;
        let head = "NAMESPACE ACTOR SANDBOX-SECONDS CPU-SECONDS MEMORY-GIB-HOURS DISK-GIB-HOURS SENT-BYTES";
        let head = head.split(' ').map(str::to_owned).collect();
        self.format.print(&totals, || table([head].into_iter().chain(totals.iter().map(cells))))
    }
}

fn cells(total: &UsageTotal) -> Vec<String> {
    row([
        &total.namespace,
        &total.actor,
        &format!("{:.1}", total.sandbox_seconds),
        &format!("{:.2}", total.cpu_seconds),
        &format!("{:.4}", total.memory_byte_seconds / GIB_HOUR),
        &format!("{:.4}", total.disk_byte_seconds / GIB_HOUR),
        &total.sent_bytes,
    ])
}
