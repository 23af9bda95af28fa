//! A model's weights, in the shape that its family describes.

use super::blocks::{PerLayerEmbedding, Places};
use super::classifier::Classifier;
use super::description::Description;
use super::families;
use super::keys::{Keys, KeysRead};
use super::loader::{Loader, Norm, Table};
use super::options::LoadOptions;
use super::rope::Rope;
use super::state::Rewind;
use super::streams::Gate;
use super::sublayer::{Sublayer, SublayerSpec};
use crate::cpu::{Dispatch, Matrix};
use crate::gguf::Gguf;
use crate::{Error, Result};

pub struct Network {
    pub width: usize,
    pub trained_context: usize,
    pub embedding: Table,
    pub embedding_scale: Option<f32>,
    pub places: Option<Places>,
    pub per_layer: Option<PerLayerEmbedding>,
    pub ropes: Vec<Rope>,
    /// How far the ropes are ahead of a row's position.
    pub rope_lead: usize,
    /// The sublayers of each of the file's layers.
    pub layers: Vec<Vec<Sublayer>>,
    pub final_gate: Option<Gate>,
    /// BERT has none.
    pub head: Option<Head>,
    pub classifier: Option<Classifier>,
}

/// What turns a row of the residual into logits.
pub struct Head {
    pub norm: Option<Norm>,
    pub matrix: Matrix,
    pub scale: Option<f32>,
    pub cap: Option<f32>,
}

impl Network {
    /// Checks the whole file and chooses kernels. Nothing is packed yet. `context` is what the user asked for.
    pub fn open(file: &Gguf, context: Option<usize>, dispatch: &mut Dispatch) -> Result<Self> {
        let read = KeysRead::default();
        let keys = Keys::of_file(file, &read)?;
        if families::holds_only_draft_blocks(keys) {
            let path = file.path().display();
            return Err(Error::BadInput(format!(
                "{path} has only draft blocks; name their model, and give this to --draft"
            )));
        }
        Self::load(families::describe(keys)?, keys, context, dispatch)
    }

    fn load(description: Description, keys: Keys<'_>, context: Option<usize>, dispatch: &mut Dispatch) -> Result<Self> {
        let Description {
            width,
            trained_context,
            epsilon,
            has_layer_norms,
            places,
            embedding_scale,
            per_layer_embedding,
            layers: specs,
            draft_blocks,
            final_gate,
            final_norm,
            logit_scale,
            logit_cap,
        } = description;
        let mut loader = Loader::new(keys, width, epsilon, context, dispatch);
        loader.has_layer_norms = has_layer_norms;
        let vocabulary = loader.any_tensor("token_embd")?.dims().get(1).copied().unwrap_or(1);
        let embedding = Table(loader.tensor("token_embd", &[width, vocabulary])?.clone());
        let places = places.map(|spec| spec.load(&mut loader, trained_context)).transpose()?;

        let layers = Self::load_layers(&mut loader, 0, specs)?;
        let per_layer =
            per_layer_embedding.map(|size| PerLayerEmbedding::load(&mut loader, size, layers.len(), vocabulary));
        let per_layer = per_layer.transpose()?;
        let final_gate = final_gate.map(|gate| gate.load(&mut loader, false)).transpose()?;
        let head = (final_norm.is_some() || final_gate.is_some()).then(|| -> Result<Head> {
            let norm = final_norm.map(|norm| loader.norm(norm, width)).transpose()?;
            let matrix =
                loader.matrix(if keys.has_tensor("output") { "output" } else { "token_embd" }, &[width, vocabulary])?;
            Ok(Head { norm, matrix, scale: logit_scale, cap: logit_cap })
        });
        let (head, classifier) = (head.transpose()?, Classifier::load(&mut loader)?);
        let ropes = loader.finish(|block| block.is_some_and(|block| draft_blocks.contains(&block)))?;
        Ok(Self {
            width,
            trained_context,
            embedding,
            embedding_scale,
            places,
            per_layer,
            ropes,
            rope_lead: 0,
            layers,
            final_gate,
            head,
            classifier,
        })
    }

    /// `first_block` is the file's number of the first of them.
    pub fn load_layers(
        loader: &mut Loader<'_>,
        first_block: usize,
        specs: Vec<Vec<SublayerSpec>>,
    ) -> Result<Vec<Vec<Sublayer>>> {
        let (keys, mut layers, mut indices) = (loader.keys, Vec::new(), 0..);
        for (block, specs) in (first_block..).zip(specs) {
            loader.keys = keys.of_layer(block);
            let sublayers = specs.into_iter().zip(&mut indices);
            layers.push(sublayers.map(|(spec, index)| Sublayer::load(spec, index, loader)).collect::<Result<_>>()?);
        }
        loader.keys = keys;
        Ok(layers)
    }

    /// BERT has no place for a token past those that it was trained on, and reads an input in one pass.
    pub fn fitted(&self, options: &LoadOptions) -> LoadOptions {
        let mut options = options.clone();
        if self.places.is_some() {
            let context = options.context.map_or(self.trained_context, |asked| asked.min(self.trained_context));
            (options.context, options.batch) = (Some(context), options.batch.max(context));
        }
        options
    }

    /// For work on logits, which is asked only of a network that has them.
    pub fn head(&self) -> &Head {
        self.head.as_ref().expect("the network has a head")
    }

    pub fn head_matrix_mut(&mut self) -> &mut Matrix {
        &mut self.head.as_mut().expect("the network has a head").matrix
    }

    pub fn vocabulary(&self) -> usize {
        self.embedding.0.dims().get(1).copied().unwrap_or(1)
    }

    pub fn sublayers(&self) -> impl DoubleEndedIterator<Item = &Sublayer> {
        self.layers.iter().flatten()
    }

    pub fn sublayer_count(&self) -> usize {
        self.sublayers().next_back().map_or(0, |last| last.index + 1)
    }

    pub fn layer_of(&self, sublayer: usize) -> usize {
        self.layers.partition_point(|layer| layer[0].index <= sublayer) - 1
    }

    pub fn sublayer(&self, index: usize) -> &Sublayer {
        let layer = &self.layers[self.layer_of(index)];
        &layer[index - layer[0].index]
    }

    pub fn sublayer_mut(&mut self, index: usize) -> &mut Sublayer {
        let layer = self.layer_of(index);
        let first = self.layers[layer][0].index;
        &mut self.layers[layer][index - first]
    }

    /// Every matrix and what it belongs to, in the order in which a pass reads them.
    pub fn matrices_by_owner(&self) -> impl Iterator<Item = (Owner, &Matrix)> {
        let first = self.per_layer.iter().map(|per_layer| (Owner::Embedding, &per_layer.projection));
        let layers = self.sublayers().flat_map(|sublayer| sublayer.owners().zip(sublayer.matrices()));
        let gate = self.final_gate.iter().flat_map(Gate::matrices).map(|matrix| (Owner::Embedding, matrix));
        first.chain(layers).chain(gate).chain(self.head.iter().map(|head| (Owner::Head, &head.matrix)))
    }

    pub fn matrices_by_owner_mut(&mut self) -> impl Iterator<Item = (Owner, &mut Matrix)> {
        let first = self.per_layer.iter_mut().map(|per_layer| (Owner::Embedding, &mut per_layer.projection));
        let layers =
            self.layers.iter_mut().flatten().flat_map(|sublayer| sublayer.owners().zip(sublayer.matrices_mut()));
        let gate = self.final_gate.iter_mut().flat_map(Gate::matrices_mut).map(|matrix| (Owner::Embedding, matrix));
        first.chain(layers).chain(gate).chain(self.head.iter_mut().map(|head| (Owner::Head, &mut head.matrix)))
    }

    pub fn matrices(&self) -> Vec<&Matrix> {
        self.matrices_by_owner().map(|(_, matrix)| matrix).collect()
    }

    /// How many experts a token uses in a layer that has them.
    pub fn experts_used(&self) -> Option<usize> {
        self.sublayers().find_map(|sublayer| Some(sublayer.body.routed()?.count_and_used().1))
    }

    /// The file's bytes that one token is multiplied by.
    pub fn bytes_for_each_token(&self) -> usize {
        let used = self.experts_used().unwrap_or(1);
        let bytes = |matrix: &Matrix| match matrix.is_routed() {
            true => matrix.file_bytes() / matrix.experts() * used.min(matrix.experts()),
            false => matrix.file_bytes(),
        };
        self.matrices().into_iter().map(bytes).sum()
    }

    /// How far back a whole sequence can always go.
    pub fn rewind(&self) -> Rewind {
        self.sublayers().filter_map(|sublayer| sublayer.body.rewind()).max().unwrap_or(Rewind::Anywhere)
    }

    pub fn looks_ahead(&self) -> bool {
        self.sublayers().any(|sublayer| sublayer.body.looks_ahead())
    }
}

/// The parts of a network that are placed as one.
#[derive(Clone, Copy, PartialEq)]
pub enum Owner {
    /// What comes before the first layer or after the last, and never leaves the host.
    Embedding,
    /// All of a sublayer but its routed experts.
    Sublayer(usize),
    Experts(usize),
    Head,
}
