//! The names and keys of a model that is split into several files.

/// The number of files.
pub(super) const COUNT_KEY: &str = "split.count";
/// Which of them this is, from 0.
pub(super) const INDEX_KEY: &str = "split.no";
/// The number of tensors in all of them.
pub(super) const TENSORS_KEY: &str = "split.tensors.count";

/// A name of the form `STEM-00002-of-00005.gguf`.
pub struct ShardName<'a> {
    pub stem: &'a str,
    pub count: usize,
}

impl<'a> ShardName<'a> {
    pub fn parse(name: &'a str) -> Option<Self> {
        let number = |digits: &str| digits.parse::<usize>().ok().filter(|&number| digits.len() == 5 && number > 0);
        let (rest, count) = name.strip_suffix(".gguf")?.rsplit_once("-of-")?;
        let (stem, index) = rest.rsplit_once('-')?;
        number(index)?;
        Some(Self { stem, count: number(count)? })
    }

    /// The name of each file of the model, in order.
    pub fn all(&self) -> impl Iterator<Item = String> {
        (1..=self.count).map(|number| format!("{}-{number:05}-of-{:05}.gguf", self.stem, self.count))
    }
}
