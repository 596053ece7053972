//! Claims on a warm set, and pauses.

use std::{
    collections::BTreeSet,
    fmt::{self, Formatter},
    time::{Duration, Instant},
};

use cubelet_api::{ApplyRequest, Client, ManifestFile};
use cubelet_sandbox_core::{
    SandboxId,
    adapter::Command,
    object::{ClaimSpec, Kind, ObjectKey},
};
use futures_util::future::try_join_all;
use serde_json::json;

use crate::{
    Result,
    command::bounded,
    connection::follow,
    image,
    report::{cell, table, verdict},
    residue,
    rounds::{EXEC_TARGET, Rounds, order},
    runtime::{CUBELET_SOCKET, Runtime},
    sample::{ECHO, Stopwatch, Times},
};

const SET: &str = "pool";
const STOCK: u32 = 4;
const CROWD: u32 = 200;

/// A warm set, over an open connection.
struct Pool(Client);

impl Pool {
    fn key() -> ObjectKey {
        ObjectKey::new(Kind::Set, "", SET)
    }

    async fn fill(&self, replicas: u32) -> Result<()> {
        let container = json!({ "name": "main", "image": image::NAME, "stayUp": true });
        let set = json!({
            "apiVersion": "cubelet.dev/v1alpha1",
            "kind": "SandboxSet",
            "metadata": { "name": SET },
            "spec": { "replicas": replicas, "template": { "spec": { "containers": [container] } } },
        });
        self.0.apply(&ApplyRequest::new(vec![ManifestFile::new(SET, set.to_string())])).await?;
        self.refilled().await
    }

    async fn refilled(&self) -> Result<()> {
        residue::rest()?;
        bounded("a refill", async { Ok(self.0.wait_for_object(&Self::key()).await.map(drop)?) })
            .await
    }

    /// Never a cold create in disguise.
    async fn claim(&self) -> Result<SandboxId> {
        let mut spec = ClaimSpec::new(SET);
        (spec.create_on_no_stock, spec.claim_timeout) = (false, Duration::ZERO);
        Ok(self.0.claim("", spec).await?.sandboxes[0].metadata.uid)
    }

    async fn destroy(&self, id: SandboxId) -> Result<()> {
        Ok(self.0.destroy(&id.into(), Some(Duration::ZERO)).await.map(drop)?)
    }

    async fn first_output(&self) -> Result<Duration> {
        let mut stopwatch = Stopwatch::start();
        let id = self.claim().await?;
        let process = self.0.exec(&id.into(), "", &Command::new(ECHO)).await?;
        let code = follow(process, &mut stopwatch).await?;
        let sample = stopwatch.stop(code)?;
        self.destroy(id).await?;
        self.refilled().await?;
        Ok(sample.first_output)
    }

    async fn pause_and_resume(&self) -> Result<Duration> {
        let (target, began) = (EXEC_TARGET.into(), Instant::now());
        let paused = self.0.pause(&target).await?;
        let resumed = self.0.resume(&target).await?;
        match (paused.status.paused, resumed.status.paused) {
            (true, false) => Ok(began.elapsed()),
            _ => Err("the sandbox was not paused and then resumed".into()),
        }
    }

    /// How many different sandboxes a crowd of claims got, and how long the slowest took.
    async fn crowd(&self) -> Result<(usize, Duration)> {
        self.fill(CROWD).await?;
        residue::long_rest()?;
        let began = Instant::now();
        let claimed = try_join_all((0..CROWD).map(|_| self.claim())).await?;
        let took = began.elapsed();
        let different = BTreeSet::from_iter(claimed);
        self.0.delete_objects(vec![Self::key()], Some(Duration::ZERO), false).await?;
        try_join_all(different.iter().map(|id| self.destroy(*id))).await?;
        Ok((different.len(), took))
    }
}

pub(crate) struct Pools {
    /// Cubelet's claims, crun's runs, Cubelet's pauses by call and by command, and podman's.
    times: [Vec<Duration>; 5],
    crowd: (usize, Duration),
}

/// Cubelet and podman have a container [`EXEC_TARGET`].
pub(crate) async fn measure(
    [cubelet, crun, podman]: [&Runtime; 3],
    rounds: &Rounds,
) -> Result<Pools> {
    eprintln!("claims and pauses");
    let pool = Pool(Client::connect(CUBELET_SOCKET).await?);
    pool.fill(STOCK).await?;
    let mut times: [Vec<_>; 5] = Default::default();
    for round in 0..rounds.warm_up + rounds.counted {
        for turn in order(round, times.len()) {
            let time = match turn {
                0 => bounded("a claim", pool.first_output()).await?,
                1 => crun.run(&format!("cold-{round}")).await?.returned,
                2 => bounded("a pause", pool.pause_and_resume()).await?,
                3 => cubelet.pause_and_resume(EXEC_TARGET).await?,
                _ => podman.pause_and_resume(EXEC_TARGET).await?,
            };
            times[turn].extend((round >= rounds.warm_up).then_some(time));
            residue::rest()?;
        }
    }
    Ok(Pools { times, crowd: pool.crowd().await? })
}

impl Pools {
    pub(crate) fn write(&self, f: &mut Formatter<'_>) -> fmt::Result {
        table(f, "Claims and pauses", &["", "Cubelet", "peer", "its time", "ratio", "goal"])?;
        let rows = [
            ("claim to first output, open connection", 0, "bare crun's run", 1, 0.5),
            ("pause plus resume, open connection", 2, "podman's commands", 4, 0.1),
            ("pause plus resume, as commands", 3, "podman's commands", 4, 0.1),
        ];
        for (what, own, peer, theirs, goal) in rows {
            let [own, theirs] =
                [own, theirs].map(|index| Times::from_iter(self.times[index].clone()));
            let ratio = verdict(own.median() / theirs.median(), goal);
            writeln!(
                f,
                "| {what} | {} | {peer} | {} | **{ratio}** | {goal} |",
                cell(own),
                cell(theirs)
            )?;
        }
        let (different, slowest) = (self.crowd.0, self.crowd.1.as_millis());
        writeln!(
            f,
            "\n{CROWD} claims at once, on a set of {CROWD}, got {different} different sandboxes. The slowest took {slowest} ms."
        )
    }
}
