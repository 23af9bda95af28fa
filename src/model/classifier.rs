//! A reranker's last step, from one hidden row to a score for each label. It runs once for an input, so it is plain code.

use super::loader::Loader;
use crate::Result;

pub struct Classifier {
    /// BERT's, whose results go through tanh.
    pooler: Option<Affine>,
    output: Affine,
}

struct Affine {
    rows: Vec<f32>,
    biases: Vec<f32>,
}

impl Affine {
    fn load(loader: &mut Loader<'_>, name: &str, count: usize) -> Result<Self> {
        let biases = loader.optional_values(&format!("{name}.bias"), count)?;
        Ok(Self {
            rows: loader.values(name, &[loader.width, count])?,
            biases: biases.unwrap_or_else(|| vec![0.0; count]),
        })
    }

    /// Each sum is in f64, in order.
    fn apply(&self, input: &[f32]) -> impl Iterator<Item = f32> {
        self.rows.chunks_exact(input.len()).zip(&self.biases).map(move |(row, &bias)| {
            row.iter().zip(input).fold(f64::from(bias), |sum, (&a, &b)| sum + f64::from(a) * f64::from(b)) as f32
        })
    }
}

impl Classifier {
    pub fn load(loader: &mut Loader<'_>) -> Result<Option<Self>> {
        let Some(output) = loader.keys.optional_tensor("cls.output") else { return Ok(None) };
        let pooler = loader.keys.has_tensor("cls").then(|| Affine::load(loader, "cls", loader.width)).transpose()?;
        Ok(Some(Self {
            pooler,
            output: Affine::load(loader, "cls.output", output.dims().get(1).copied().unwrap_or(1))?,
        }))
    }

    pub fn labels(&self) -> usize {
        self.output.biases.len()
    }

    pub fn has_pooler(&self) -> bool {
        self.pooler.is_some()
    }

    pub fn scores(&self, row: &[f32]) -> Vec<f32> {
        let pooled = self.pooler.as_ref().map(|pooler| Vec::from_iter(pooler.apply(row).map(libm::tanhf)));
        self.output.apply(pooled.as_deref().unwrap_or(row)).collect()
    }
}
