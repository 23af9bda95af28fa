//! The models that a server answers with: the one that it was given, or any that is cached.

mod catalogue;
mod keeper;
mod served;
mod shelf;

use std::ops::Deref;
use std::sync::Arc;
use std::time::Duration;

pub use self::catalogue::{Entry, default_name};
pub use self::served::{Served, Setup};
pub use self::shelf::Shelf;
use self::shelf::Visit;
use super::error::ApiResult;

pub enum Models {
    /// Any name means this one.
    One(Arc<Served>),
    OnDemand(Shelf),
}

/// A model that stays loaded while this lives.
pub struct InUse {
    served: Arc<Served>,
    /// It is dropped last, so that the model's memory is free as soon as it is unloaded.
    _visit: Option<Visit>,
}

impl Deref for InUse {
    type Target = Served;

    fn deref(&self) -> &Served {
        &self.served
    }
}

/// A model that is in memory.
pub struct Loaded {
    pub entry: Entry,
    pub context: usize,
    /// Its weights and one full context, about.
    pub bytes: u64,
    /// How long it stays if no request comes.
    pub time_left: Duration,
}

impl Loaded {
    fn of(served: &Served, time_left: Duration) -> Self {
        let (file, context) = (served.model.file(), served.preparer.context);
        let entry = Entry { name: served.name.clone(), path: file.path().to_owned() };
        Self { entry, context, bytes: file.file_bytes() + served.model.state_bytes(context), time_left }
    }
}

impl Models {
    /// The model that `name` means, which is loaded if need be. It then stays for `keep_loaded`, if that is given.
    pub async fn acquire(&self, name: Option<&str>, keep_loaded: Option<Duration>) -> ApiResult<InUse> {
        match self {
            Self::One(served) => Ok(InUse { served: Arc::clone(served), _visit: None }),
            Self::OnDemand(shelf) => shelf.acquire(name, keep_loaded).await,
        }
    }

    /// Loads a model for `keep_loaded`, or unloads it if that is no time at all. Returns its name.
    pub async fn load_or_unload(&self, name: Option<&str>, keep_loaded: Option<Duration>) -> ApiResult<String> {
        match self {
            Self::OnDemand(shelf) if keep_loaded == Some(Duration::ZERO) => shelf.dismiss(name).await,
            _ => Ok(self.acquire(name, keep_loaded).await?.name.clone()),
        }
    }

    /// The file that `name` means, which is not loaded for this.
    pub async fn find(&self, name: Option<&str>) -> ApiResult<Entry> {
        match self {
            Self::One(served) => Ok(Loaded::of(served, Duration::MAX).entry),
            Self::OnDemand(shelf) => shelf.find(name).await,
        }
    }

    /// All that can be asked for.
    pub async fn list(&self) -> ApiResult<Vec<Entry>> {
        match self {
            Self::One(_) => Ok(vec![self.find(None).await?]),
            Self::OnDemand(shelf) => shelf.list().await,
        }
    }

    pub fn loaded(&self) -> Vec<Loaded> {
        match self {
            Self::One(served) => vec![Loaded::of(served, Duration::MAX)],
            Self::OnDemand(shelf) => shelf.loaded(),
        }
    }

    /// No text of more bytes than this fits in any model's context.
    pub fn longest_prompt_bytes(&self) -> u64 {
        match self {
            Self::One(served) => served.longest_prompt_bytes,
            Self::OnDemand(_) => u64::MAX,
        }
    }
}

impl Drop for Models {
    fn drop(&mut self) {
        match self {
            Self::One(served) => served.finish(),
            Self::OnDemand(shelf) => shelf.close(),
        }
    }
}
