//! The plan for images.

use std::collections::BTreeMap;
use std::time::Duration;

use super::{Image, ImagePlan, ImagePolicy, ImageReason, ImageRemoval};
use crate::space::{Filesystem, Gauge, Space};

impl ImagePolicy {
    /// Chooses the images to remove at the time `now`, in O(n log n) of images and their layers.
    ///
    /// Images past the maximum age go in any case. If bytes or inodes are at the high threshold,
    /// the least recently used go, until whichever it was is down to the low one. A layer counts as
    /// freed only when all that hold it go, and an image whose going would free nothing stays.
    ///
    /// Others write to the disk too: measure it again after carrying out a plan.
    pub fn plan<Id: Clone, LayerId: Ord>(
        &self,
        images: &[Image<Id, LayerId>],
        filesystem: Filesystem,
        now: Duration,
    ) -> ImagePlan<Id> {
        self.plan_to_free(Space::ZERO, images, filesystem, now)
    }

    /// Like [`ImagePolicy::plan`], and frees at least `needed` if it can, whatever the thresholds.
    pub fn plan_to_free<Id: Clone, LayerId: Ord>(
        &self,
        needed: Space,
        images: &[Image<Id, LayerId>],
        filesystem: Filesystem,
        now: Duration,
    ) -> ImagePlan<Id> {
        let (bytes, inodes) = (filesystem.bytes(), filesystem.inodes());
        let excess = Space::new(
            self.excess(bytes.counted()).max(needed.bytes),
            self.excess(inodes.counted()).max(needed.inodes),
        );
        let mut layers = Layers::of(images);
        let mut removals = Vec::new();
        let mut freed = Space::ZERO;
        for index in self.candidates(images, now) {
            let unused_for = now.saturating_sub(images[index].idle_since());
            let missing = excess.minus(freed);
            let reason = if self.maximum_age.is_some_and(|maximum| unused_for > maximum) {
                ImageReason::Expired { unused_for }
            } else if missing.bytes > 0 {
                ImageReason::Bytes { usage: bytes.usage() }
            } else if missing.inodes > 0 {
                ImageReason::Inodes { usage: inodes.usage() }
            } else {
                break;
            };
            let frees = layers.release(index);
            freed = freed.plus(frees);
            removals.push((index, ImageRemoval { id: images[index].id.clone(), reason, frees }));
        }
        // Only now is it known which layers go.
        removals.retain(|(index, removal)| {
            matches!(removal.reason, ImageReason::Expired { .. }) || layers.loses_any(*index)
        });
        let removals = removals.into_iter().map(|(_, removal)| removal).collect();
        ImagePlan { removals, freed, shortfall: excess.minus(freed) }
    }

    fn excess(&self, gauge: Gauge) -> u64 {
        let is_due = self.high < 100 && gauge.usage() >= self.high;
        if is_due { gauge.excess_over(self.low) } else { 0 }
    }

    /// The indices of the images that may go, least recently used first.
    fn candidates<Id, L>(&self, images: &[Image<Id, L>], now: Duration) -> Vec<usize> {
        let mut candidates: Vec<_> = (images.iter().enumerate())
            .filter(|(_, image)| !image.in_use && !image.pinned)
            .filter(|(_, image)| now.saturating_sub(image.added_at) >= self.minimum_age)
            .map(|(index, image)| (image.idle_since(), image.added_at, index))
            .collect();
        candidates.sort_unstable();
        candidates.into_iter().map(|(_, _, index)| index).collect()
    }
}

/// Counts the references to each layer.
struct Layers {
    stored: Vec<Stored>,
    /// For each image, indices into `stored`.
    by_image: Vec<Vec<usize>>,
}

struct Stored {
    size: Space,
    references: usize,
}

impl Layers {
    fn of<Id, LayerId: Ord>(images: &[Image<Id, LayerId>]) -> Self {
        let mut numbers = BTreeMap::new();
        let mut stored = Vec::new();
        let mut by_image = Vec::with_capacity(images.len());
        for image in images {
            let references = image.layers.iter().map(|layer| {
                let number = *numbers.entry(&layer.id).or_insert_with(|| {
                    stored.push(Stored { size: layer.size, references: 0 });
                    stored.len() - 1
                });
                stored[number].references += 1;
                number
            });
            by_image.push(references.collect());
        }
        Self { stored, by_image }
    }

    /// Drops an image's references, and returns what that frees.
    fn release(&mut self, image: usize) -> Space {
        self.by_image[image].iter().fold(Space::ZERO, |freed, number| {
            let layer = &mut self.stored[*number];
            layer.references -= 1;
            if layer.references == 0 { freed.plus(layer.size) } else { freed }
        })
    }

    /// Whether a layer of the image takes space and has no reference left.
    fn loses_any(&self, image: usize) -> bool {
        let mut layers = self.by_image[image].iter().map(|number| &self.stored[*number]);
        layers.any(|layer| layer.references == 0 && layer.size != Space::ZERO)
    }
}
