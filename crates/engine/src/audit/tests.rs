//! The record on a real directory.

use std::{fs, time::Duration};

use cubelet_sandbox_core::{Timestamp, audit::AuditNetwork};
use cubelet_service::AuditRequest;
use futures_util::{StreamExt, TryStreamExt};

use super::{retention::Limits, *};

fn sandbox(namespace: &str, id: u64) -> Metadata {
    let mut metadata = Metadata::default();
    (metadata.namespace, metadata.name) = (namespace.into(), format!("box-{id}").into());
    metadata.uid = SandboxId::from_bits(id);
    metadata
}

fn connection(host: &str, allowed: bool) -> AuditEntry {
    AuditEntry::connection(AuditNetwork::new(host, 443, allowed, "default"))
}

fn change(number: usize) -> AuditEntry {
    let mut entry = AuditEntry::new(AuditKind::Change, "update");
    entry.message = number.to_string();
    entry
}

fn open(directory: &Path) -> Arc<AuditLog> {
    AuditLog::open(Some(directory), AuditSettings::default()).unwrap()
}

async fn read(log: &Arc<AuditLog>, adapt: impl FnOnce(&mut AuditRequest)) -> Vec<AuditEntry> {
    let mut request = AuditRequest::default();
    adapt(&mut request);
    log.read(&request, false).await.unwrap().try_collect().await.unwrap()
}

fn numbers(entries: &[AuditEntry]) -> Vec<usize> {
    entries.iter().map(|entry| entry.message.parse().unwrap()).collect()
}

#[tokio::test]
async fn entries_on_disk_and_in_memory_read_as_one_record_in_either_order() {
    let directory = tempfile::tempdir().unwrap();
    let boxes = [sandbox("a", 1), sandbox("a", 2), sandbox("b", 3)];
    let mut log = open(directory.path());
    for number in 0..1500 {
        if number == 900 {
            log.close().await;
            log = open(directory.path());
        }
        log.record_about(&boxes[number % 3], change(number));
    }
    let all = read(&log, |_| {}).await;
    assert_eq!(numbers(&all), Vec::from_iter(0..1500));
    let of_a = read(&log, |it| (it.namespace, it.newest_first) = ("a".into(), true)).await;
    assert_eq!(numbers(&of_a), Vec::from_iter((0..1500).rev().filter(|it| it % 3 != 2)));
    let id = boxes[2].uid.to_string();
    let by_id = read(&log, |it| (it.namespace, it.name) = ("a".into(), id.into())).await;
    assert_eq!(numbers(&by_id), Vec::from_iter((2..1500).step_by(3)));
    let foreign = read(&log, |it| (it.namespace, it.sandbox) = ("a".into(), Some(boxes[2].uid)));
    assert_eq!(foreign.await, []);
    assert_eq!(read(&log, |it| it.since = Some(all[700].time)).await, all[700..]);
    assert_eq!(read(&log, |it| it.kinds = vec![AuditKind::File]).await, []);

    let mut request = AuditRequest::default();
    (request.follow, request.after) = (true, all[1498].sequence);
    let follower = tokio::spawn(log.read(&request, false).await.unwrap().collect::<Vec<_>>());
    log.record_about(&boxes[0], change(1500));
    log.close().await;
    let followed = follower.await.unwrap().into_iter().map(|it| it.ok().map(|it| it.message));
    assert_eq!(Vec::from_iter(followed), [Some("1499".into()), Some("1500".into()), None]);
}

#[tokio::test]
async fn a_flood_is_counted_and_hides_neither_a_denial_nor_a_neighbour() {
    let log = AuditLog::open(None, AuditSettings::default()).unwrap();
    let (loud, quiet) = (sandbox("a", 1), sandbox("a", 2));
    for number in 0..20_000 {
        let host = if number % 2 == 0 { "same.test".into() } else { format!("{number}.test") };
        log.record_about(&loud, connection(&host, true));
    }
    log.record_about(&loud, connection("denied.test", false));
    log.record_about(&quiet, connection("quiet.test", true));
    log.forget(loud.uid);
    let all = read(&log, |_| {}).await;
    assert!(all.len() < 2000, "{}", all.len());
    assert_eq!(all.iter().map(|entry| entry.count.max(1)).sum::<u64>(), 20_002);
    let shown = Vec::from_iter(all.iter().map(ToString::to_string)).join("\n");
    for line in ["deny denied.test:443", "allow quiet.test", "same.test:443 rule=default count="] {
        assert!(shown.contains(line), "{line}");
    }
    assert_eq!(Vec::from_iter(log.subjects()), [quiet.uid]);
}

#[tokio::test]
async fn many_sandboxes_that_flood_together_lose_nobody_an_entry() {
    let directory = tempfile::tempdir().unwrap();
    let log = open(directory.path());
    for id in 1..=60 {
        log.record_about(&sandbox("quiet", 1000), change(id as usize));
        (0..500).for_each(|_| log.record_about(&sandbox("loud", id), connection("a.test", true)));
    }
    log.close().await;
    let log = open(directory.path());
    assert_eq!(
        numbers(&read(&log, |it| it.namespace = "quiet".into()).await),
        Vec::from_iter(1..=60)
    );
    let loud = read(&log, |it| it.namespace = "loud".into()).await;
    assert_eq!(loud.iter().map(|entry| entry.count.max(1)).sum::<u64>(), 30_000);
}

#[test]
fn a_flooder_is_heard_again_as_time_passes_even_if_the_clock_was_set_back() {
    let (mut limiter, start) = (Limiter::default(), Timestamp::from_unix_nanos(0));
    let mut admitted = |seconds| {
        let now = start + Duration::from_secs(seconds);
        (0..1000).filter_map(|_| limiter.admit(connection("a.test", true), now, false)).count()
    };
    assert_eq!([5000, 5002, 10, 11, 500].map(&mut admitted), [500, 10, 0, 5, 500]);
}

/// Stores entries as the writer does, and returns how many each sandbox has afterwards.
async fn kept(entries: Vec<(Metadata, AuditEntry)>, limits: Limits) -> impl Fn(u64) -> usize {
    let directory = tempfile::tempdir().unwrap();
    let database = Database::new(directory.path());
    let first = backlog::sequence_at(now()) - 1_000_000;
    let limits = Limits { first_sequence: first + limits.first_sequence, ..limits };
    let mut entries = Vec::from_iter(entries.into_iter().map(|(own, entry)| entry.about(&own)));
    entries.iter_mut().zip(first..).for_each(|(entry, sequence)| entry.sequence = sequence);
    for batch in entries.chunks(100) {
        let written = database.write(|tables| {
            let json = Vec::from_iter(batch.iter().map(|it| serde_json::to_vec(it).unwrap()));
            tables.insert(batch.iter().zip(json.iter().map(Vec::as_slice)))?;
            retention::enforce(tables, limits).map(drop)
        });
        written.unwrap();
    }
    database.close();
    let log = open(directory.path());
    let all = read(&log, |_| {}).await;
    log.close().await;
    move |id| all.iter().filter(|entry| entry.uid.bits() == id).count()
}

const SMALL: Limits = Limits { first_sequence: 0, namespace_bytes: 64 << 10, total_bytes: 1 << 30 };

#[tokio::test]
async fn in_a_full_namespace_the_loudest_sandbox_loses_its_entries_and_no_other() {
    let quiet = (1..=100).map(|id| (sandbox("a", id), change(0)));
    let flood = (0..2000).map(|_| (sandbox("a", 500), connection("a.test", true)));
    let kept = kept(quiet.chain(flood).collect(), SMALL).await;
    assert!((1..=100).all(|id| kept(id) == 1));
    assert!((50..200).contains(&kept(500)), "{}", kept(500));
}

#[tokio::test]
async fn of_many_small_sandboxes_the_oldest_go_and_the_largest_namespace_pays_for_the_total() {
    let quiet = (0..50).map(|_| (sandbox("quiet", 5000), change(0)));
    let many = (1..=1000).map(|id| (sandbox("busy", id), change(0)));
    let limits = Limits { namespace_bytes: 1 << 30, total_bytes: 64 << 10, ..SMALL };
    let kept = kept(quiet.chain(many).collect(), limits).await;
    assert_eq!(kept(5000), 50);
    assert!((1..700).all(|id| kept(id) == 0) && (900..=1000).all(|id| kept(id) == 1));
}

#[tokio::test]
async fn expired_entries_go() {
    let entries = (1..=20).map(|id| (sandbox("a", id), change(0))).collect();
    let kept = kept(entries, Limits { first_sequence: 10, ..SMALL }).await;
    assert!((1..=20).all(|id| kept(id) == usize::from(id > 10)));
}

#[tokio::test]
async fn a_journal_is_taken_up_without_its_cut_line_and_a_damaged_database_is_set_aside() {
    let directory = tempfile::tempdir().unwrap();
    let path = |name| directory.path().join(name);
    let log = open(directory.path());
    log.record(change(0));
    log.close().await;
    let line = |number, ahead| {
        let mut entry = change(number);
        entry.sequence = log.latest() + ahead;
        serde_json::to_string(&entry).unwrap()
    };
    let journal = format!("\n{}\n{}\n{:.20}\n{}", line(0, 0), line(1, 1), line(9, 2), line(2, 3));
    fs::write(path("journal"), journal).unwrap();
    let log = open(directory.path());
    assert_eq!(numbers(&read(&log, |_| {}).await), [0, 1, 2]);
    log.close().await;

    fs::File::options().write(true).open(path("entries.redb")).unwrap().set_len(5000).unwrap();
    open(directory.path()).close().await;
    let log = open(directory.path());
    let left = Vec::from_iter(read(&log, |_| {}).await.into_iter().map(|entry| entry.action));
    assert_eq!(left, ["AuditRecordDamaged"]);
    assert_eq!(fs::metadata(path("entries.damaged")).unwrap().len(), 5000);
}

#[test]
fn a_command_line_shows_a_variables_name_in_place_of_its_value() {
    let argv = ["sh", "-c", "curl -u me:hunter2-and-more it's", ""].map(String::from);
    let variables = [("SHORT", "sh"), ("PART", "hunter2-"), ("KEY", "hunter2-and-more")];
    let variables = variables.map(|(name, value)| (name.to_owned(), value.to_owned()));
    let line = calls::command_line(argv.iter(), variables.iter().map(|it| (&it.0, &it.1)));
    assert_eq!(line, r"sh -c 'curl -u me:${KEY} it'\''s' ''");
}
