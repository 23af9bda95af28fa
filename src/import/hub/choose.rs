//! Picks a model among a repository's GGUF files.

use std::collections::BTreeMap;

use super::RepoFile;
use crate::gguf::split::ShardName;
use crate::{Error, Result};

/// Types from the nearest to the default, Q4_K_M, to the farthest, by size and by how much of the model they keep.
const NEAREST_FIRST: &str = "Q4_K_M Q4_K_XL Q4_K_L Q4_K_S Q4_K IQ4_NL IQ4_XS Q4_1 Q4_0 MXFP4_MOE MXFP4 NVFP4 Q4 \
    Q5_K_S Q5_K_M Q5_K_XL Q5_K_L Q5_K Q5_0 Q5_1 Q6_K Q6_K_L Q6_K_XL Q3_K_XL Q3_K_L Q8_0 Q8_K_XL Q8 \
    Q3_K_M Q3_K IQ3_M IQ3_S Q3_K_S IQ3_XS IQ3_XXS Q2_K_XL Q2_K_L Q2_K IQ2_M Q2_K_S IQ2_S IQ2_XS IQ2_XXS \
    Q2_0 TQ2_0 TQ1_0 IQ1_M IQ1_S Q1_0 F16 FP16 BF16 F32 FP32";
/// Words that mark an image encoder or a draft head, wherever they are in a file's path.
const HELPER_WORDS: [&str; 4] = ["mmproj", "dflash", "dspark", "eagle3"];
/// Words that mark such a file only at the start of its name. Elsewhere they say how a model was made.
const HELPER_OPENINGS: [&str; 2] = ["mtp", "imatrix"];
/// A model that is called a draft can be run alone, so it is passed over only if there is another.
const DRAFT_WORD: &str = "draft";

/// One GGUF file, or the files of a split model.
pub(super) struct GgufModel<'a> {
    /// The path in the repository, without the shard's number and the extension.
    pub stem: &'a str,
    files: Vec<&'a RepoFile>,
}

impl<'a> GgufModel<'a> {
    /// The files in order, if the repository has them all.
    pub fn files(&self) -> Result<Vec<&'a RepoFile>> {
        let mut files = self.files.clone();
        files.sort_by_key(|file| &file.name);
        match ShardName::parse(&files[0].name) {
            Some(name) if !name.all().eq(files.iter().map(|file| file.name.as_str())) => Err(Error::Download(format!(
                "only {} of the {} files of {} are available; choose another type",
                files.len(),
                name.count,
                self.stem
            ))),
            _ => Ok(files),
        }
    }
}

/// The language models among `files`. Image encoders, importance matrices and draft heads are GGUF files too.
pub(super) fn gguf_models(files: &[RepoFile]) -> Vec<GgufModel<'_>> {
    let mut models = BTreeMap::<_, Vec<_>>::new();
    for file in files {
        let Some(whole_stem) = file.name.strip_suffix(".gguf") else { continue };
        if !is_helper(whole_stem) {
            let shard_stem = ShardName::parse(&file.name).map(|name| name.stem);
            models.entry((shard_stem.unwrap_or(whole_stem), shard_stem.is_some())).or_default().push(file);
        }
    }
    let is_draft = |stem: &str| words(stem).any(|word| word == DRAFT_WORD);
    if !models.keys().all(|(stem, _)| is_draft(stem)) {
        models.retain(|(stem, _), _| !is_draft(stem));
    }
    models.into_iter().map(|((stem, _), files)| GgufModel { stem, files }).collect()
}

fn words(name: &str) -> impl Iterator<Item = String> {
    name.split(['-', '_', '.', ' ', '/']).map(str::to_lowercase)
}

fn is_helper(stem: &str) -> bool {
    let stem = stem.to_lowercase();
    let (folder, name) = stem.rsplit_once('/').unwrap_or(("", &stem));
    let opening = words(name).next().unwrap_or_default();
    HELPER_WORDS.iter().any(|word| stem.contains(word)) || HELPER_OPENINGS.contains(&&*opening) || folder == "mtp"
}

/// The model whose name has the upper-case `tag` as whole words. The shortest wins, so that `Q4_K_M` is not taken
/// for `UD-Q4_K_M`; of equals, one file wins over a split copy.
pub(super) fn by_tag<'a, 'b>(models: &'a [GgufModel<'b>], tag: &str) -> Option<&'a GgufModel<'b>> {
    models.iter().filter(|model| has_tag(model.stem, tag)).min_by_key(|model| model.stem.len())
}

pub(super) fn has_tag(name: &str, tag: &str) -> bool {
    let name = name.to_ascii_uppercase();
    name.match_indices(tag).any(|(start, _)| {
        let (before, after) = (&name[..start], &name[start + tag.len()..]);
        (before.is_empty() || before.ends_with(['-', '.', '_', '/']))
            && (after.is_empty() || after.starts_with(['-', '.', '/']))
    })
}

/// Whether `tag` is the whole name of the GGUF file `name`, but for its shard's number and its extension.
pub(super) fn is_named(name: &str, tag: &str) -> bool {
    let stem = ShardName::parse(name).map_or(name.trim_end_matches(".gguf"), |shard| shard.stem);
    stem.rsplit('/').next().is_some_and(|stem| stem.eq_ignore_ascii_case(tag))
}

/// The tag under which `model` is cached. One that was asked for by its file's name goes under its type, if that stands
/// for the same model, so that it is not fetched twice.
pub(super) fn cache_tag<'t>(models: &[GgufModel], model: &GgufModel, tag: &'t str) -> &'t str {
    let stands_for_it = |tag: &&str| by_tag(models, tag).is_some_and(|other| other.stem == model.stem);
    NEAREST_FIRST.split(' ').find(stands_for_it).filter(|_| is_named(model.stem, tag)).unwrap_or(tag)
}

/// The model for a user who named no type: the only one, or that whose type is nearest to the default.
pub(super) fn nearest<'a, 'b>(models: &'a [GgufModel<'b>]) -> Option<&'a GgufModel<'b>> {
    match models {
        [only] => Some(only),
        _ => NEAREST_FIRST.split(' ').find_map(|tag| by_tag(models, tag)),
    }
}

pub(super) fn no_match(repo: &str, tag: &str, models: &[GgufModel]) -> Error {
    if models.is_empty() {
        return Error::Download(format!("{repo} has neither a GGUF model nor safetensors weights with a config.json"));
    }
    let names: Vec<_> = models.iter().map(|model| model.stem).collect();
    Error::Download(format!("{repo} has no {tag} file; write {repo}:TYPE with the type of one of {}", names.join(", ")))
}
