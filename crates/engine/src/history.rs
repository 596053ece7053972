//! A ring buffer of recent items that readers can follow.

use std::{collections::VecDeque, sync::Arc};

use cubelet_sandbox_core::{Error, ErrorKind, Result, adapter::BoxStream};
use futures_util::stream;
use parking_lot::Mutex;
use tokio::sync::watch;

use crate::stopped;

/// The last items, numbered without gaps. A slow reader blocks nobody, and gets an error once it
/// has fallen behind.
pub(crate) struct History<T> {
    ring: Mutex<Ring<T>>,
    capacity: usize,
    /// Holds whether the history is closed, and ticks at each item.
    changed: watch::Sender<bool>,
}

struct Ring<T> {
    items: VecDeque<T>,
    /// The number of the last item.
    latest: u64,
}

impl<T: Clone + Send + 'static> History<T> {
    /// The first item gets the number after `start`.
    pub(crate) fn new(start: u64, capacity: usize) -> Arc<Self> {
        let ring = Mutex::new(Ring { items: VecDeque::new(), latest: start });
        Arc::new(Self { ring, capacity, changed: watch::Sender::new(false) })
    }

    pub(crate) fn latest(&self) -> u64 {
        self.ring.lock().latest
    }

    pub(crate) fn push(&self, item: T) {
        let mut ring = self.ring.lock();
        if ring.items.len() == self.capacity {
            ring.items.pop_front();
        }
        ring.items.push_back(item);
        ring.latest += 1;
        self.changed.send_modify(|_| {});
    }

    pub(crate) fn close(&self) {
        self.changed.send_replace(true);
    }

    /// Every item after number `seen`, now and later. An error is the last item.
    pub(crate) fn follow(self: &Arc<Self>, seen: u64) -> Result<BoxStream<Result<T>>> {
        self.after(seen)?;
        let state = Some((self.clone(), self.changed.subscribe(), seen));
        Ok(Box::pin(stream::unfold(state, |state| async {
            let (history, mut changed, seen) = state?;
            loop {
                let closed = *changed.borrow_and_update();
                match history.after(seen) {
                    Ok(Some(item)) => return Some((Ok(item), Some((history, changed, seen + 1)))),
                    Ok(None) if closed => return Some((Err(stopped()), None)),
                    Ok(None) => changed.changed().await.ok()?,
                    Err(error) => return Some((Err(error), None)),
                }
            }
        })))
    }

    fn after(&self, seen: u64) -> Result<Option<T>> {
        let ring = self.ring.lock();
        let unseen = ring.latest.checked_sub(seen).and_then(|count| usize::try_from(count).ok());
        let index = unseen.and_then(|unseen| ring.items.len().checked_sub(unseen));
        let kept = self.capacity;
        let message = format_args!("revision {seen} is not among the last {kept}; start again");
        let index = index.ok_or_else(|| Error::new(ErrorKind::OutOfRange, message))?;
        Ok(ring.items.get(index).cloned())
    }
}

#[cfg(test)]
mod tests {
    use futures_util::StreamExt;

    use super::*;

    #[tokio::test]
    async fn a_reader_resumes_where_it_was_and_is_told_when_it_fell_behind() {
        let history = History::new(100, 3);
        "abcd".chars().for_each(|item| history.push(item));
        for unknown in [100, 105] {
            assert_eq!(history.follow(unknown).err().unwrap().kind(), ErrorKind::OutOfRange);
        }
        let mut reader = history.follow(101).unwrap();
        assert_eq!(reader.next().await, Some(Ok('b')));
        "ef".chars().for_each(|item| history.push(item));
        assert_eq!(reader.next().await.unwrap().unwrap_err().kind(), ErrorKind::OutOfRange);
        assert_eq!(reader.next().await, None);
    }
}
