//! Running a pass, and keeping a failure in it from ending any answer but the one at fault.

use std::io::ErrorKind;
use std::time::Instant;

use super::Scheduler;
use crate::generate::stream::Stage;
use crate::generate::{Stream, catching_panics};
use crate::{Error, Result};

impl Scheduler<'_> {
    /// Runs what has been planned: the suspects one at a time, and the rest together. False if there was nothing.
    pub(super) fn run_passes(&mut self, streams: &mut [&mut Stream]) -> bool {
        let holders = streams.iter().filter(|stream| !stream.has_ended() && stream.stage != Stage::Waiting);
        let claims: Vec<_> = holders.map(|stream| self.claim(stream)).collect();
        let planned = streams.iter_mut().filter(|stream| !stream.feed.is_empty()).map(|stream| &mut **stream);
        let (mut suspects, mut rest): (Vec<_>, Vec<_>) = planned.partition(|stream| stream.suspect);
        let mut ran = false;
        for pass in suspects.chunks_mut(1).chain([&mut rest[..]]).filter(|pass| !pass.is_empty()) {
            if let Err(error) = catching_panics(|| self.run_pass(pass)) {
                self.recover(pass, &claims, error);
            }
            ran = true;
        }
        ran
    }

    fn run_pass(&mut self, streams: &mut [&mut Stream]) -> Result<()> {
        let only_writing = streams.iter().all(|stream| stream.stage == Stage::Writing);
        let rows = streams.iter().map(|stream| stream.feed.len()).sum();
        let (mut steps, wanted): (Vec<_>, Vec<_>) = streams.iter_mut().map(|stream| stream.step()).unzip();
        let (started, mut failures) = (Instant::now(), Vec::new());
        self.model.forward_sparing(&mut steps, &mut self.logits, &mut failures)?;
        if only_writing {
            self.costs.observe(rows, started.elapsed());
        }
        for (index, error) in failures {
            streams[index].fail(self.model, error);
        }
        let mut start = 0;
        for (stream, rows) in streams.iter_mut().zip(wanted) {
            let logits = start..start + rows * self.model.vocabulary();
            start = logits.end;
            if stream.has_ended() {
                continue;
            }
            let logits = stream.score(self.model, &self.logits[logits])?;
            if logits.is_empty() {
                if stream.checkpoints.contains(&stream.position()) {
                    self.keep(&stream.sequence);
                }
            } else if self.leaves_grammars_undrawn && stream.generator.constraint.is_some() {
                stream.undrawn.extend_from_slice(logits);
            } else {
                stream.take_logits(self.model, logits);
            }
        }
        Ok(())
    }

    /// Deals with a pass that failed as a whole, and so spoiled the sequences in it. An answer ends only if it failed
    /// alone with nothing left to give way. `claims` are those of all the streams that hold memory.
    pub(super) fn recover(&mut self, pass: &mut [&mut Stream], claims: &[u64], error: Error) {
        let others_hold_memory = claims.len() > 1 || self.cache.bytes() > 0;
        if may_be_for_want_of_memory(&error) && others_hold_memory {
            tracing::warn!("trying again with no prompt cache and fewer answers at once: {error}");
            self.room_after_failure = Some(claims.iter().sum::<u64>() / 4 * 3);
            self.shrink_caches(0);
        } else if let [stream] = pass {
            return stream.fail(self.model, error);
        } else {
            tracing::warn!("trying each of {} answers by itself: {error}", pass.len());
            pass.iter_mut().for_each(|stream| stream.suspect = true);
        }
        for stream in pass.iter_mut().filter(|stream| !stream.has_ended()) {
            stream.undrawn.clear();
            drop(stream.set_aside(self.model));
        }
    }
}

/// A device does not say why it failed, and the cache's sequences take its memory too.
fn may_be_for_want_of_memory(error: &Error) -> bool {
    match error {
        Error::Io { source, .. } => source.kind() == ErrorKind::OutOfMemory,
        other => matches!(other, Error::Device(_)),
    }
}
