//! The thread that loads and unloads models, and divides the room among them.
//!
//! A loaded model has its [`Share`] for certain. What the shares leave is divided equally, for more answers at once and
//! for prompt caches, and is taken back before another model is loaded. A model is never unloaded while a request holds
//! it: it stops taking new ones, which wait their turn, and goes when the last has ended.

use std::collections::{HashMap, VecDeque};
use std::path::PathBuf;
use std::sync::Arc;
use std::sync::mpsc::Receiver;
use std::thread::{Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::shelf::{Resident, Shelf};
use super::{Entry, InUse, Served, Setup};
use crate::generate::{Contexts, Share, catching_panics};
use crate::gguf::Gguf;
use crate::server::error::{ApiError, ApiResult};
use crate::{LoadOptions, Model, Result};

/// While a wish waits for room, the keeper looks this often whether its client is still there.
const PATIENCE: Duration = Duration::from_millis(100);

pub enum Notice {
    Wish(Wish),
    /// A model may have no users now.
    Idle,
    Close,
}

/// A request that waits for a model.
pub struct Wish {
    pub entry: Entry,
    pub reply: oneshot::Sender<ApiResult<InUse>>,
    /// Once it has been worked out.
    pub share: Option<Share>,
}

pub struct Keeper<'scope, 'env> {
    scope: &'scope Scope<'scope, 'env>,
    shelf: Shelf,
    options: LoadOptions,
    /// The bytes for all the models.
    room: u64,
    setup: Setup,
    /// In the order of asking.
    wishes: VecDeque<Wish>,
    threads: HashMap<PathBuf, ScopedJoinHandle<'scope, ()>>,
}

impl<'scope, 'env> Keeper<'scope, 'env> {
    pub fn new(
        scope: &'scope Scope<'scope, 'env>,
        shelf: Shelf,
        options: LoadOptions,
        room: u64,
        setup: Setup,
    ) -> Self {
        Self { scope, shelf, options, room, setup, wishes: VecDeque::new(), threads: HashMap::new() }
    }

    pub fn run(mut self, notices: &Receiver<Notice>) {
        loop {
            for notice in notices.recv_timeout(self.time_to_sleep()).into_iter().chain(notices.try_iter()) {
                match notice {
                    Notice::Wish(wish) => self.wishes.push_back(wish),
                    Notice::Idle => {}
                    Notice::Close => {
                        self.unload("the server is stopping", |_| true);
                        return;
                    }
                }
            }
            let has_expired = |resident: &Resident| resident.users == 0 && resident.time_left().is_zero();
            let stopped = self.threads.iter().filter(|(_, thread)| thread.is_finished());
            let stopped: Vec<_> = stopped.map(|(path, _)| path.clone()).collect();
            let has_failed = |resident: &Resident| resident.users == 0 && stopped.contains(&resident.path);
            if self.unload("it was idle", has_expired) | self.unload("its thread has failed", has_failed) {
                self.divide_spare_room(None);
            }
            self.grant_wishes();
        }
    }

    /// Until the next model has been idle for long enough.
    fn time_to_sleep(&self) -> Duration {
        let residents = self.shelf.residents();
        let idle = residents.iter().filter(|resident| resident.users == 0).map(Resident::time_left);
        idle.fold(if self.wishes.is_empty() { Duration::MAX } else { PATIENCE }, Duration::min)
    }

    /// Loads what is wished for, in order, until one must wait for room.
    fn grant_wishes(&mut self) {
        loop {
            self.wishes.retain(|wish| !wish.reply.is_closed());
            // A model that was leaving stays if the wish that it was making room for has been given up.
            let first = self.wishes.front().map(|wish| &wish.entry.path);
            let mut residents = self.shelf.residents();
            if first.is_none_or(|path| residents.iter().any(|resident| resident.path == *path)) {
                residents.iter_mut().for_each(|resident| resident.is_leaving = false);
            }
            drop(residents);
            self.grant_those_that_are_loaded();

            let Some(mut wish) = self.wishes.pop_front() else { return };
            match catching_panics(|| self.try_to_load(&mut wish)) {
                Ok(is_loaded) => {
                    self.wishes.push_front(wish);
                    if !is_loaded {
                        return;
                    }
                }
                Err(error) => {
                    self.shelf.residents().iter_mut().for_each(|resident| resident.is_leaving = false);
                    self.divide_spare_room(None);
                    tracing::warn!("cannot load {}: {error}", wish.entry.name);
                    let _ = wish.reply.send(Err(ApiError::from(error).with_reason("the model cannot be loaded")));
                }
            }
        }
    }

    fn grant_those_that_are_loaded(&mut self) {
        for wish in std::mem::take(&mut self.wishes) {
            match self.shelf.visit(|resident| resident.path == wish.entry.path) {
                Some(model) => drop(wish.reply.send(Ok(model))),
                None => self.wishes.push_back(wish),
            }
        }
    }

    /// False if it must wait for requests to other models to end.
    fn try_to_load(&mut self, Wish { entry, share, .. }: &mut Wish) -> Result<bool> {
        let (parallel, helpers) = (self.setup.options.parallel, self.setup.helpers);
        let share = match *share {
            Some(share) => share,
            None => *share.insert(Share::of(&Gguf::open(&entry.path)?, &self.options, parallel, helpers, self.room)?),
        };
        self.choose_leavers(share);
        self.unload("its memory is needed", |resident| resident.is_leaving && resident.users == 0);
        if self.shelf.residents().iter().any(|resident| resident.is_leaving) {
            return Ok(false);
        }
        let room = self.divide_spare_room(Some(share));
        self.load(entry, share, Contexts { bytes: room, longest: share.context })?;
        Ok(true)
    }

    /// Marks as many as must go for `share` to fit, or all if it does not fit even alone. The idle come first, then those
    /// that are already leaving, and among equals the one that was used longest ago.
    fn choose_leavers(&self, share: Share) {
        let mut residents = self.shelf.residents();
        let mut needed =
            residents.iter().map(|resident| resident.share.bytes()).fold(share.bytes(), u64::saturating_add);
        residents.sort_by_key(|resident| (resident.users > 0, !resident.is_leaving, resident.last_used));
        for resident in residents.iter_mut() {
            resident.is_leaving = needed > self.room;
            needed -= if resident.is_leaving { resident.share.bytes() } else { 0 };
        }
    }

    /// Gives each model its room for sequences, and returns that of the `newcomer`.
    fn divide_spare_room(&self, newcomer: Option<Share>) -> u64 {
        let residents: Vec<_> = self.shelf.residents().iter().map(|it| (Arc::clone(&it.served), it.share)).collect();
        let shares: Vec<_> = residents.iter().map(|&(_, share)| share).chain(newcomer).collect();
        let spare = shares.iter().map(Share::bytes).fold(self.room, u64::saturating_sub) / shares.len().max(1) as u64;
        residents.iter().for_each(|(served, share)| served.set_room(share.contexts + spare));
        newcomer.map_or(0, |share| share.contexts + spare)
    }

    fn load(&mut self, entry: &Entry, share: Share, contexts: Contexts) -> Result<()> {
        let (started, mut options) = (Instant::now(), self.options.clone());
        // Other programs may have taken memory since the server started.
        let free = options.memory_limit.or_else(crate::os::free_memory);
        (options.context, options.memory_limit) = (Some(share.context), free.map(|free| free.min(self.room)));
        let mut model = Model::load_as_asked(&entry.path, &options, self.options.context)?;
        let other = self.shelf.residents().first().map(|resident| Arc::clone(&resident.served.model));
        if let Some(other) = other {
            model.share_threads_of(&other);
        }
        let (served, thread) =
            Served::start(self.scope, entry.name.clone(), (Arc::new(model), None), contexts, &self.setup, ())?;
        tracing::info!(
            "loaded {} in {:.1} s, with a context of {} tokens and {} MB set aside",
            entry.name,
            started.elapsed().as_secs_f64(),
            share.context,
            share.bytes().div_ceil(1_000_000)
        );
        served.warn_if_it_cannot_chat();
        self.threads.insert(entry.path.clone(), thread);
        self.shelf.residents().push(Resident {
            served: Arc::new(served),
            path: entry.path.clone(),
            share,
            names: Vec::new(),
            users: 0,
            last_used: Instant::now(),
            keep_loaded: self.shelf.unload_after(),
            is_leaving: false,
        });
        Ok(())
    }

    /// Unloads those that `must_go`, and tells whether there were any.
    fn unload(&mut self, why: &str, must_go: impl Fn(&Resident) -> bool) -> bool {
        let going: Vec<_> = self.shelf.residents().extract_if(.., |resident| must_go(resident)).collect();
        let there_were_some = !going.is_empty();
        for Resident { served, path, .. } in going {
            served.finish();
            // A panic there has been logged already.
            drop(self.threads.remove(&path).map(ScopedJoinHandle::join));
            tracing::info!("unloaded {}: {why}", served.name);
            drop(served);
            crate::heap::release_free_memory();
        }
        there_were_some
    }
}
