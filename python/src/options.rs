//! Python's keyword arguments as the library's options. `widelane/_types.py` documents them.

use std::path::PathBuf;

use clap::ValueEnum;
use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value};
use widelane::text::Message;
use widelane::{Error, LoadOptions, Prompt, Request, Result, ToolChoice};

const MEGABYTE: u64 = 1_000_000;

/// A keyword's value, which is taken out so that those left over can be refused.
struct Keywords(Map<String, Value>);

impl Keywords {
    fn parse(json: &str) -> Result<Self> {
        serde_json::from_str(json)
            .map(Self)
            .map_err(|error| Error::BadInput(format!("cannot read the options: {error}")))
    }

    /// `None` in Python is the same as leaving the keyword out.
    fn take<T: DeserializeOwned>(&mut self, name: &str) -> Result<Option<T>> {
        let value = self.0.remove(name).unwrap_or_default();
        Option::deserialize(value).map_err(|error| Error::BadInput(format!("{name}: {error}")))
    }

    fn take_choice<T: ValueEnum>(&mut self, name: &str) -> Result<Option<T>> {
        let unknown = |_| {
            let choices = T::value_variants().iter().filter_map(T::to_possible_value);
            let choices = Vec::from_iter(choices.map(|choice| choice.get_name().to_owned())).join(", ");
            Error::BadInput(format!("{name} must be one of {choices}"))
        };
        self.take::<String>(name)?.map(|choice| T::from_str(&choice, true).map_err(unknown)).transpose()
    }

    fn take_megabytes(&mut self, name: &str) -> Result<Option<u64>> {
        Ok(self.take::<u64>(name)?.map(|megabytes| megabytes.saturating_mul(MEGABYTE)))
    }

    fn finish(self) -> Result<()> {
        self.0.keys().next().map_or(Ok(()), |name| Err(Error::BadInput(format!("there is no option `{name}`"))))
    }
}

pub fn load_options(json: &str) -> Result<LoadOptions> {
    let (mut keywords, mut options) = (Keywords::parse(json)?, LoadOptions::default());
    options.threads = keywords.take("threads")?;
    options.context = keywords.take("context")?;
    if let Some(batch) = keywords.take("batch")? {
        (options.batch, options.offload.grows_batch) = (batch, false);
    }
    options.isa = keywords.take_choice("isa")?;
    options.kv_type = keywords.take_choice("kv")?.unwrap_or_default();
    options.memory_limit = keywords.take_megabytes("memory")?;
    options.draft_file = keywords.take("draft_file")?;
    options.offload.plugin = keywords.take("offload")?.unwrap_or(options.offload.plugin);
    options.offload.layers = keywords.take("offload_layers")?;
    options.offload.memory_limit = keywords.take_megabytes("offload_memory")?;
    options.offload.device = keywords.take("offload_device")?;
    options.offload.plugin_dir = keywords.take::<PathBuf>("plugin_dir")?;
    keywords.finish().map(|()| options)
}

/// The prompt is `messages` or `text`.
pub fn request(json: &str) -> Result<Request> {
    let mut keywords = Keywords::parse(json)?;
    let mut request = Request::new(match keywords.take::<Vec<Message>>("messages")? {
        Some(messages) => Prompt::Messages(messages),
        None => Prompt::Text(keywords.take("text")?.unwrap_or_default()),
    });
    request.max_tokens = keywords.take("max_tokens")?;
    request.stops = keywords.take("stop")?.unwrap_or_default();
    request.schema = keywords.take("schema")?;
    request.thinking = keywords.take("thinking")?;
    request.reasoning_effort = keywords.take("reasoning_effort")?;
    request.tools = keywords.take("tools")?.unwrap_or_default();
    request.tool_choice = match keywords.take::<String>("tool_choice")?.as_deref() {
        None | Some("auto") => ToolChoice::Auto,
        Some("none") => ToolChoice::None,
        Some("required") => ToolChoice::Required,
        Some(name) => ToolChoice::Named(name.to_owned()),
    };
    let sampling = &mut request.sampling;
    sampling.temperature = keywords.take("temperature")?;
    sampling.top_k = keywords.take("top_k")?;
    sampling.top_p = keywords.take("top_p")?;
    sampling.min_p = keywords.take("min_p")?;
    sampling.repeat_penalty = keywords.take("repeat_penalty")?;
    sampling.presence_penalty = keywords.take("presence_penalty")?.unwrap_or_default();
    sampling.frequency_penalty = keywords.take("frequency_penalty")?.unwrap_or_default();
    sampling.seed = keywords.take("seed")?;
    keywords.finish().map(|()| request)
}
