//! Well-formed files whose keys and tensors have been altered, through the loader and two passes.
//!
//! Random bytes would seldom get past the reader, so the input is a list of edits to one of the fixtures.

use std::path::Path;
use std::sync::LazyLock;

use arbitrary::{Result, Unstructured};
use widelane::gguf::{Gguf, Metadata, Tensor, TensorInfo, TensorType, Value, Writer};
use widelane::{Isa, KvType, LoadOptions, Logits, Model, Session};

const LARGEST_TENSOR: usize = 1 << 18;
const NAMES: [&str; 8] = ["llama", "qwen2", "qwen3", "qwen3moe", "qwen35", "qwen35moe", "gemma4", "gemma4-experts"];
/// Keys that the loader reads and most fixtures lack.
const KEYS: [&str; 12] = [
    "attention.key_length",
    "attention.recurrent_layers",
    "attention.shared_kv_layers",
    "attention.sliding_window",
    "expert_count",
    "final_logit_softcapping",
    "full_attention_interval",
    "nextn_predict_layers",
    "rope.dimension_count",
    "rope.scaling.factor",
    "rope.scaling.original_context_length",
    "rope.scaling.type",
];
const WORDS: [&str; 7] = ["", "yarn", "linear", "gpt2", "qwen35", "gemma4", "llama"];

static FIXTURES: LazyLock<[Gguf; 8]> = LazyLock::new(|| {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("../fixtures/oracle");
    NAMES.map(|name| Gguf::open(&folder.join(format!("{name}.gguf"))).unwrap())
});

struct Part {
    name: String,
    dims: Vec<usize>,
    ty: TensorType,
    /// Repeated or cut to the size that the edits leave.
    bytes: &'static [u8],
}

impl Part {
    fn of(tensor: &'static Tensor) -> Self {
        Self { name: tensor.name().into(), dims: tensor.dims().into(), ty: tensor.ty(), bytes: tensor.bytes() }
    }
}

pub fn check(input: &[u8]) -> bool {
    let mut input = Unstructured::new(input);
    let (fixture, flags) = (&FIXTURES[input.choose_index(NAMES.len()).unwrap_or(0)], input.arbitrary().unwrap_or(0_u8));
    let mut metadata = fixture.metadata().clone();
    let mut parts: Vec<_> = fixture.tensors().iter().map(Part::of).collect();
    while !input.is_empty() && edit(&mut input, &mut metadata, &mut parts).is_ok() {}

    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join("model.gguf");
    let mut options = LoadOptions::default();
    (options.threads, options.isa, options.memory_limit) = (Some(1), Some(Isa::Scalar), Some(1 << 30));
    options.kv_type = if flags & 1 == 0 { KvType::F16 } else { KvType::Q8 };
    options.offload.plugin = "none".into();
    let Some(model) = write(&path, &metadata, &parts).and_then(|()| Model::load(&path, &options).ok()) else {
        return false;
    };
    if flags & 6 == 6 {
        crate::gguf::check_text(&metadata);
    }
    let mut session = Session::new(&model);
    [&[1, 0][..], &[2]].into_iter().all(|tokens| {
        let Ok(logits) = session.feed(tokens, Logits::Last) else { return false };
        assert!(logits.len() == model.vocabulary() && logits.iter().all(|logit| logit.is_finite()));
        true
    })
}

fn write(path: &Path, metadata: &Metadata, parts: &[Part]) -> Option<()> {
    let infos: Vec<_> = parts.iter().map(|part| TensorInfo::new(&part.name, &part.dims, part.ty)).collect();
    let mut writer = Writer::create(path, metadata, &infos).ok()?;
    for part in parts {
        let values = Some(part.dims.iter().product()).filter(|&values| values <= LARGEST_TENSOR)?;
        let len = part.ty.bytes_for(values);
        writer.write(&part.bytes.repeat(len.div_ceil(part.bytes.len()))[..len]).unwrap();
    }
    writer.finish().ok()
}

fn edit(input: &mut Unstructured<'_>, metadata: &mut Metadata, parts: &mut Vec<Part>) -> Result<()> {
    let keys: Vec<String> = metadata.iter().map(|(key, _)| key.to_owned()).collect();
    let kind = input.int_in_range(0..=8)?;
    if kind < 3 {
        let architecture = metadata.get("general.architecture").map(Value::to_string).unwrap_or_default();
        let key =
            if kind == 0 { format!("{architecture}.{}", input.choose(&KEYS)?) } else { input.choose(&keys)?.clone() };
        match kind {
            2 => {
                *metadata = metadata.iter().filter(|entry| entry.0 != key).map(|(key, at)| (key, at.clone())).collect()
            }
            _ => metadata.insert(key, value(input)?),
        }
        return Ok(());
    }
    let index = input.choose_index(parts.len())?;
    match kind {
        3 => drop(parts.remove(index)),
        4 => parts[index].ty = TensorType::from_id(input.int_in_range(0..=40)?).unwrap_or(TensorType::F32),
        5 => parts[index].dims = (0..input.int_in_range(1..=3)?).map(|_| size(input)).collect::<Result<_>>()?,
        6 => parts[index].name = any_part(input)?.name,
        7 => parts.push(any_part(input)?),
        // One size changes wherever it occurs, which often leaves a model that agrees with itself.
        _ => {
            let (old, new) = (*input.choose(&parts[index].dims)?, size(input)?);
            parts.iter_mut().flat_map(|part| &mut part.dims).filter(|dim| **dim == old).for_each(|dim| *dim = new);
            for key in keys {
                if metadata.optional::<usize>(&key).is_ok_and(|size| size == Some(old)) {
                    metadata.insert(key, new as u32);
                }
            }
        }
    }
    Ok(())
}

fn any_part(input: &mut Unstructured<'_>) -> Result<Part> {
    let fixture = input.choose(&*FIXTURES)?;
    input.choose(fixture.tensors()).map(Part::of)
}

fn size(input: &mut Unstructured<'_>) -> Result<usize> {
    let byte: u8 = input.arbitrary()?;
    Ok(usize::from(byte % 16) * [1, 16, 32, 64][usize::from(byte / 64)])
}

fn value(input: &mut Unstructured<'_>) -> Result<Value> {
    Ok(match input.int_in_range(0..=7)? {
        0 | 1 => (size(input)? as u32).into(),
        2 => input.choose(&[1 << 20, u64::from(u32::MAX), u64::MAX]).copied()?.into(),
        3 => input.arbitrary::<f32>()?.into(),
        4 => input.arbitrary::<i8>()?.into(),
        5 => (*input.choose(&WORDS)?).into(),
        6 => (0..input.int_in_range(0..=8)?).map(|_| input.arbitrary()).collect::<Result<Vec<bool>>>()?.into(),
        _ => (0..input.int_in_range(0..=8)?).map(|_| Ok(size(input)? as u32)).collect::<Result<Vec<_>>>()?.into(),
    })
}
