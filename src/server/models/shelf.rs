//! The models that are loaded on demand, as requests see them. A request takes one that is loaded at once, and asks the
//! [keeper](super::keeper) for any other.

use std::path::PathBuf;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError, mpsc};
use std::thread::{Builder, Scope, ScopedJoinHandle};
use std::time::{Duration, Instant};

use tokio::sync::oneshot;

use super::catalogue::{Catalogue, Entry};
use super::keeper::{Keeper, Notice, Wish};
use super::{InUse, Loaded, Served, Setup};
use crate::Result;
use crate::generate::Share;
use crate::server::error::{ApiError, ApiResult};
use crate::server::intake::off_this_thread;
use crate::server::{OnDemandOptions, failed};

/// How many of the names by which a loaded model was asked for are remembered.
const MOST_NAMES: usize = 16;

/// A model that is loaded.
pub(super) struct Resident {
    pub served: Arc<Served>,
    pub path: PathBuf,
    pub share: Share,
    /// Those that are known to mean it, without a look at the cache.
    pub names: Vec<String>,
    /// The requests that hold it.
    pub users: usize,
    pub last_used: Instant,
    /// How long it stays once it has no users.
    pub keep_loaded: Duration,
    /// Whether another model is waiting for its memory, so that it takes no new users.
    pub is_leaving: bool,
}

impl Resident {
    pub fn time_left(&self) -> Duration {
        self.keep_loaded.saturating_sub(if self.users == 0 { self.last_used.elapsed() } else { Duration::ZERO })
    }
}

#[derive(Clone)]
pub struct Shelf {
    residents: Arc<Mutex<Vec<Resident>>>,
    catalogue: Arc<Catalogue>,
    keeper: mpsc::Sender<Notice>,
    unload_after: Duration,
}

impl Shelf {
    /// Starts the keeper, with `room` for all the models. Its thread runs until [`close`](Self::close), and drops
    /// `while_running` as it ends.
    pub fn open<'scope>(
        scope: &'scope Scope<'scope, '_>,
        options: &OnDemandOptions,
        room: u64,
        setup: &Setup,
        while_running: impl Send + 'scope,
    ) -> Result<(Self, ScopedJoinHandle<'scope, ()>)> {
        let (keeper, notices) = mpsc::channel();
        let catalogue = Arc::new(Catalogue { default: options.default_model.clone() });
        let shelf = Self { residents: Arc::default(), catalogue, keeper, unload_after: options.unload_after };
        let keeper = Keeper::new(scope, shelf.clone(), options.load.clone(), room, setup.clone());
        let run = move || {
            keeper.run(&notices);
            drop(while_running);
        };
        Ok((shelf, Builder::new().name("widelane-keeper".into()).spawn_scoped(scope, run).map_err(failed)?))
    }

    pub(super) fn close(&self) {
        let _ = self.keeper.send(Notice::Close);
    }

    pub(super) fn residents(&self) -> MutexGuard<'_, Vec<Resident>> {
        self.residents.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub(super) async fn acquire(&self, name: Option<&str>, keep_loaded: Option<Duration>) -> ApiResult<InUse> {
        let name = name.unwrap_or_default();
        let model = match self.visit(|resident| resident.names.iter().any(|known| known == name)) {
            Some(model) => model,
            None => self.look_up_and_load(name).await?,
        };
        let is_it = |resident: &Resident| Arc::ptr_eq(&resident.served, &model.served);
        self.change(is_it, |resident| {
            resident.keep_loaded = keep_loaded.unwrap_or(resident.keep_loaded);
            if resident.names.len() < MOST_NAMES && !resident.names.iter().any(|known| known == name) {
                resident.names.push(name.to_owned());
            }
        });
        Ok(model)
    }

    async fn look_up_and_load(&self, name: &str) -> ApiResult<InUse> {
        let entry = self.find(Some(name)).await?;
        if let Some(model) = self.visit(|resident| resident.path == entry.path) {
            return Ok(model);
        }
        let (reply, granted) = oneshot::channel();
        self.keeper.send(Notice::Wish(Wish { entry, reply, share: None })).map_err(|_| ApiError::stopping())?;
        granted.await.map_err(|_| ApiError::stopping())?
    }

    /// Becomes a user of the model that `is_wanted`, if it is loaded and is not leaving.
    pub(super) fn visit(&self, is_wanted: impl Fn(&Resident) -> bool) -> Option<InUse> {
        let mut residents = self.residents();
        let resident = residents.iter_mut().find(|resident| !resident.is_leaving && is_wanted(resident))?;
        resident.users += 1;
        let visit = Visit { shelf: self.clone(), path: resident.path.clone() };
        Some(InUse { served: Arc::clone(&resident.served), _visit: Some(visit) })
    }

    fn change(&self, is_it: impl Fn(&Resident) -> bool, change: impl FnOnce(&mut Resident)) {
        if let Some(resident) = self.residents().iter_mut().find(|resident| is_it(resident)) {
            change(resident);
        }
    }

    /// Has a model unloaded as soon as it has no users, and returns its name.
    pub(super) async fn dismiss(&self, name: Option<&str>) -> ApiResult<String> {
        let entry = self.find(name).await?;
        self.change(|resident| resident.path == entry.path, |resident| resident.keep_loaded = Duration::ZERO);
        let _ = self.keeper.send(Notice::Idle);
        Ok(entry.name)
    }

    pub(super) async fn find(&self, name: Option<&str>) -> ApiResult<Entry> {
        let (catalogue, name) = (Arc::clone(&self.catalogue), name.unwrap_or_default().to_owned());
        off_this_thread(move || catalogue.find(&name)).await
    }

    pub(super) async fn list(&self) -> ApiResult<Vec<Entry>> {
        let catalogue = Arc::clone(&self.catalogue);
        off_this_thread(move || catalogue.list()).await
    }

    /// Those whose time is up are as good as gone.
    pub(super) fn loaded(&self) -> Vec<Loaded> {
        let residents = self.residents();
        let staying = residents.iter().filter(|resident| resident.users > 0 || !resident.time_left().is_zero());
        staying.map(|resident| Loaded::of(&resident.served, resident.time_left())).collect()
    }

    pub(super) fn unload_after(&self) -> Duration {
        self.unload_after
    }
}

/// One request's use of a model.
pub(super) struct Visit {
    shelf: Shelf,
    path: PathBuf,
}

impl Drop for Visit {
    fn drop(&mut self) {
        let is_it = |resident: &Resident| resident.path == self.path;
        self.shelf.change(is_it, |resident| {
            (resident.users, resident.last_used) = (resident.users - 1, Instant::now());
        });
        let _ = self.shelf.keeper.send(Notice::Idle);
    }
}
