//! The models that are on this machine, and the names that stand for them.

use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::cache::{Cache, Entry};
use super::name::without_hub_host;
use super::{FileType, cache_dir, ollama};
use crate::{Error, Result};

/// A model that needs no download or conversion.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct CachedModel {
    /// What [`resolve`](super::resolve), [`find_cached`](super::find_cached) and
    /// [`remove_cached`](super::remove_cached) take for it.
    pub name: String,
    /// The GGUF file; for a split model, the first.
    pub path: PathBuf,
    /// The size of all its files.
    pub bytes: u64,
    pub(super) keeper: Keeper,
}

/// Whose files a model's are.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Keeper {
    /// It is stored under `tag`. `title` is its repository's or its folder's own name.
    Cache { entry: Entry, tag: String, title: String },
    /// `unused_settings` are the parts of its Modelfile that only ollama applies.
    Ollama { unused_settings: Vec<&'static str> },
}

/// How much of a model's name a user gave, from the most to the least.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(super) enum Likeness {
    Exact,
    /// All but what goes without saying: the hub's host, or the default tag.
    Implied,
    /// The whole title, without the owner or without the tag.
    Title,
    /// The title up to one of its hyphens.
    Start,
}

impl CachedModel {
    /// Whether the file is ollama's, rather than in widelane's own cache.
    pub fn belongs_to_ollama(&self) -> bool {
        matches!(self.keeper, Keeper::Ollama { .. })
    }

    /// The path, for a model that is about to be run.
    pub(super) fn use_path(&self) -> PathBuf {
        if let Keeper::Ollama { unused_settings } = &self.keeper
            && !unused_settings.is_empty()
        {
            let (name, settings) = (&self.name, unused_settings.join(" and "));
            tracing::info!("using the weights of ollama's {name}, without its Modelfile's {settings}");
        }
        self.path.clone()
    }

    fn likeness(&self, wanted: &str) -> Option<Likeness> {
        let own = match &self.keeper {
            Keeper::Cache { title, .. } => Name { title: title.to_lowercase(), ..Name::parse(&self.name) },
            Keeper::Ollama { .. } => Name::parse(&self.name),
        };
        if self.name.eq_ignore_ascii_case(wanted) { Some(Likeness::Exact) } else { own.likeness(&Name::parse(wanted)) }
    }
}

/// The parts of `owner/title:tag`, in lower case.
struct Name {
    /// All that comes before the tag.
    base: String,
    title: String,
    /// `None` also for `latest`, which is ollama's word for no tag.
    tag: Option<String>,
}

impl Name {
    fn parse(name: &str) -> Self {
        let name = without_hub_host(ollama::shortened(name)).to_lowercase();
        let (base, tag) = name.rsplit_once(':').unwrap_or((&name, "latest"));
        let title = base.rsplit('/').next().unwrap_or(base);
        Self { base: base.into(), title: title.into(), tag: (tag != "latest").then(|| tag.into()) }
    }

    fn has_default_tag(&self) -> bool {
        self.tag.as_ref().is_none_or(|tag| tag.eq_ignore_ascii_case(&FileType::default().to_string()))
    }

    fn likeness(&self, wanted: &Self) -> Option<Likeness> {
        if wanted.tag.is_some() && wanted.tag != self.tag {
            None
        } else if wanted.base == self.base && (wanted.tag.is_some() || self.has_default_tag()) {
            Some(Likeness::Implied)
        } else if wanted.base == self.base || wanted.base == self.title {
            Some(Likeness::Title)
        } else {
            self.title.strip_prefix(&wanted.base)?.starts_with('-').then_some(Likeness::Start)
        }
    }
}

pub(super) struct Catalog {
    /// The cache's, and then ollama's.
    pub models: Vec<CachedModel>,
    /// The names of ollama's models that cannot be run, each with the reason.
    unusable: Vec<(String, String)>,
}

impl Catalog {
    pub fn from_env() -> Result<Self> {
        let own = cache_dir().map_or(Ok(Vec::new()), |root| Cache { root }.models())?;
        let mut catalog = Self { models: own, unusable: Vec::new() };
        for (name, model) in ollama::folders().iter().flat_map(|folder| ollama::pulled(folder)) {
            match model {
                Ok(_) if catalog.models.iter().any(|known| known.name.eq_ignore_ascii_case(&name)) => {}
                Ok(model) => catalog.models.push(model),
                Err(reason) => catalog.unusable.push((name, reason)),
            }
        }
        Ok(catalog)
    }

    /// The models that `name` is most like, if it is at least as like them as `least`.
    fn likest(&self, name: &str, least: Likeness) -> Vec<&CachedModel> {
        let best = self.models.iter().filter_map(|model| model.likeness(name)).min().filter(|&best| best <= least);
        self.models.iter().filter(|model| best.is_some() && model.likeness(name) == best).collect()
    }

    /// The model to run for `name`. Of several types of one model, the default wins.
    pub fn find(&self, name: &str, least: Likeness) -> Result<Option<&CachedModel>> {
        let is_meant = |other: &str| Name::parse(other).likeness(&Name::parse(name)) == Some(Likeness::Implied);
        if let Some((name, reason)) = self.unusable.iter().find(|(other, _)| is_meant(other))
            && self.likest(name, Likeness::Implied).is_empty()
        {
            return Err(Error::Unsupported(format!("ollama's {name} cannot be run: {reason}")));
        }
        let models = self.likest(name, least);
        let names: Vec<_> = models.iter().map(|model| Name::parse(&model.name)).collect();
        let are_all_alike = |same: fn(&Name, &Name) -> bool| names.iter().all(|name| same(name, &names[0]));
        if are_all_alike(|one, other| one.base == other.base && one.tag == other.tag) {
            return Ok(models.first().copied());
        }
        match names.iter().position(Name::has_default_tag) {
            Some(index) if are_all_alike(|one, other| one.base == other.base) => Ok(Some(models[index])),
            _ => Err(ambiguous(name, &models)),
        }
    }

    /// Deletes the one model that `name` can stand for. The start of a title is not enough for that.
    pub fn remove(&self, name: &str) -> Result<CachedModel> {
        let model = match self.likest(name, Likeness::Title)[..] {
            [model] => model,
            [] => {
                let hint = match &self.likest(name, Likeness::Start)[..] {
                    [] => "`widelane list` shows the names".to_owned(),
                    models => format!("did you mean {}?", listed(models)),
                };
                return Err(Error::BadInput(format!("no cached model is called `{name}`; {hint}")));
            }
            ref models => return Err(ambiguous(name, models)),
        };
        let Keeper::Cache { entry, tag, .. } = &model.keeper else {
            return Err(Error::BadInput(format!("{0} belongs to ollama; `ollama rm {0}` deletes it", model.name)));
        };
        entry.remove(tag)?;
        Ok(model.clone())
    }
}

fn listed(models: &[&CachedModel]) -> String {
    Vec::from_iter(models.iter().map(|model| model.name.as_str())).join(" or ")
}

fn ambiguous(name: &str, models: &[&CachedModel]) -> Error {
    Error::BadInput(format!("`{name}` could be {}; give one of these names", listed(models)))
}

/// What is in `folder`, by name. Nothing is in a folder that is absent, or is a file.
pub(super) fn children(folder: &Path) -> io::Result<Vec<PathBuf>> {
    let mut paths = match folder.read_dir() {
        Ok(entries) => entries.map(|entry| Ok(entry?.path())).collect::<io::Result<Vec<_>>>()?,
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => Vec::new(),
        Err(error) => return Err(error),
    };
    paths.sort();
    Ok(paths)
}

pub(super) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}
