//! `config.json`: the fields that every model has, and a way to read the others.

use serde::Deserialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value as Json};

use super::rope::Rope;
use super::{Checkpoint, Conversion, unsupported};
use crate::{Error, Result};

pub const CONFIG: &str = "config.json";

/// A size from 1 to 2^30, so that it divides safely and a product of two cannot overflow.
#[derive(Clone, Copy, Deserialize)]
#[serde(try_from = "usize")]
pub struct Size(usize);

impl TryFrom<usize> for Size {
    type Error = String;

    fn try_from(size: usize) -> Result<Self, String> {
        if (1..=1 << 30).contains(&size) { Ok(Self(size)) } else { Err(format!("a size of {size} is out of range")) }
    }
}

impl Size {
    pub fn get(self) -> usize {
        self.0
    }
}

/// The language model's fields that are not null, as a JSON object.
pub struct Fields(pub Json);

impl Fields {
    pub fn default_to(&mut self, name: &str, value: impl Into<Json>) {
        if self.0[name].is_null() {
            self.0[name] = value.into();
        }
    }

    /// Makes `other` stand for the field `usual` where that is absent.
    pub fn alias(&mut self, usual: &str, other: &str) {
        if let Some(value) = self.0.get(other).cloned() {
            self.default_to(usual, value);
        }
    }

    pub fn remove(&mut self, name: &str) {
        self.0.as_object_mut().map(|fields| fields.remove(name));
    }
}

/// The fields have transformers' names.
#[derive(Deserialize)]
pub struct Config {
    pub vocab_size: Size,
    pub hidden_size: Size,
    pub intermediate_size: Option<Size>,
    pub num_hidden_layers: Size,
    pub num_attention_heads: Size,
    num_key_value_heads: Option<Size>,
    head_dim: Option<Size>,
    pub max_position_embeddings: Size,
    pub rms_norm_eps: f32,
    hidden_act: Option<String>,
    pub tie_word_embeddings: Option<bool>,
    sliding_window: Option<usize>,
    use_sliding_window: Option<bool>,

    #[serde(skip)]
    pub rope: Rope,
    /// All the fields that are not null.
    #[serde(skip)]
    fields: Json,
    /// The checkpoint's, for messages.
    #[serde(skip)]
    label: String,
}

impl Config {
    /// Also finds, among those that are `known`, the conversion for its `model_type`.
    pub(super) fn read<'a>(checkpoint: &Checkpoint, known: &[&'a Conversion]) -> Result<(&'a Conversion, Self)> {
        // Python writes a limit that is no limit in this way, which is not JSON.
        let text = checkpoint.text(CONFIG)?.replace("Infinity", "null");
        let fields =
            language_model_fields(serde_json::from_str(&text).map_err(|error| checkpoint.damaged(CONFIG, error))?);
        let model_type = fields["model_type"].as_str().unwrap_or("unnamed").trim_end_matches("_text");
        let Some(&conversion) = known.iter().find(|conversion| conversion.model_type == model_type) else {
            let known: Vec<&str> = known.iter().map(|conversion| conversion.model_type).collect();
            return Err(unsupported(format!("the model type {model_type} (only {})", known.join(", "))));
        };
        let mut fields = Fields(fields);
        (conversion.adapt)(&mut fields);
        let Fields(fields) = fields;
        if fields.get("quantization_config").or(fields.get("quantization")).is_some() {
            return Err(unsupported("weights that are already quantised, as by GPTQ, AWQ, FP8 or MLX"));
        }
        let damaged = |error| checkpoint.damaged(CONFIG, error);
        let (rope, plain) = (Rope::read(&fields).map_err(damaged)?, Self::deserialize(&fields).map_err(damaged)?);
        let config = Self { rope, fields, label: checkpoint.label.clone(), ..plain };
        if let Some(activation) = config.hidden_act.as_deref().filter(|name| !matches!(*name, "silu" | "swish")) {
            return Err(unsupported(format!("a model whose hidden_act is {activation}")));
        }
        if config.head_dim() == 0 || !config.head_dim().is_multiple_of(2) {
            return Err(contradiction("the size of an attention head must be even and above zero"));
        }
        Ok((conversion, config))
    }

    /// The fields that `T` names.
    pub fn part<T: DeserializeOwned>(&self) -> Result<T> {
        T::deserialize(&self.fields).map_err(|error| super::damaged(&self.label, CONFIG, error))
    }

    /// Null if it is absent.
    pub fn field(&self, name: &str) -> &Json {
        &self.fields[name]
    }

    /// Fails unless the field is absent or has the `only` value that can be converted.
    pub fn require(&self, name: &str, only: impl Into<Json>) -> Result<()> {
        let only = only.into();
        match self.field(name) {
            value if value.is_null() || *value == only || only.as_f64().is_some_and(|only| *value == only) => Ok(()),
            value => Err(unsupported(format!("a model whose {name} is {value}"))),
        }
    }

    /// For each layer, whether the list `name` gives it one of these `kinds`.
    pub fn layers_of_kind(&self, name: &str, kinds: &[&str]) -> Result<Vec<bool>> {
        let list = self.field(name).as_array().filter(|list| list.len() == self.num_hidden_layers.get());
        let list = list.ok_or_else(|| contradiction(&format!("{name} must have num_hidden_layers items")))?;
        Ok(list.iter().map(|kind| kinds.iter().any(|wanted| kind == wanted)).collect())
    }

    pub fn feed_forward_width(&self) -> Result<usize> {
        self.intermediate_size
            .map(Size::get)
            .ok_or_else(|| Error::BadModel(format!("{CONFIG} lacks intermediate_size")))
    }

    pub fn kv_heads(&self) -> usize {
        self.num_key_value_heads.unwrap_or(self.num_attention_heads).get()
    }

    pub fn head_dim(&self) -> usize {
        self.head_dim.map_or(self.hidden_size.get() / self.num_attention_heads.get(), Size::get)
    }

    /// The sliding window, if it is in use. Where `use_sliding_window` does not say, it is `used_by_default`.
    pub fn window(&self, used_by_default: bool) -> Option<usize> {
        self.sliding_window.filter(|&window| window > 0 && self.use_sliding_window.unwrap_or(used_by_default))
    }
}

/// A model that also sees images nests its language model, which is the part that is converted.
fn language_model_fields(mut fields: Map<String, Json>) -> Json {
    if let Some(Json::Object(text_fields)) = fields.remove("text_config") {
        let outer_type = fields.get("model_type").cloned();
        fields.extend(text_fields);
        fields.extend(outer_type.map(|outer_type| ("model_type".into(), outer_type)));
    }
    fields.retain(|_, value| !value.is_null());
    fields.values_mut().for_each(whole_numbers_as_integers);
    // Some files give the count under both of its names.
    if fields.contains_key("num_local_experts") {
        fields.remove("num_experts");
        fields.remove("n_routed_experts");
    }
    Json::Object(fields)
}

/// Python writes a size that came from a division as `8.0`. An integer serves a field of either type.
fn whole_numbers_as_integers(value: &mut Json) {
    match value {
        Json::Number(number) => {
            let whole = number.as_f64().filter(|&float| number.is_f64() && float == f64::from(float as u32));
            *number = whole.map_or(number.clone(), |whole| (whole as u32).into());
        }
        Json::Array(items) => items.iter_mut().for_each(whole_numbers_as_integers),
        Json::Object(fields) => fields.values_mut().for_each(whole_numbers_as_integers),
        _ => {}
    }
}

pub(super) fn contradiction(cause: &str) -> Error {
    Error::BadModel(format!("{CONFIG} contradicts itself: {cause}"))
}
