//! Embeddings and relevance scores: inputs as the model was trained on them, and its rows pooled as its file says.

use std::borrow::Cow;

use super::classifier::Classifier;
use super::{Logits, Model, Step};
use crate::gguf::Gguf;
use crate::text::Tokenizer;
use crate::{Error, Result};

const QUERY: &str = "{query}";
const DOCUMENT: &str = "{document}";
/// The prompt that Qwen3's rerankers were trained on. Their checkpoints do not hold it.
const QWEN_FORM: &str = "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query and \
    the Instruct provided. Note that the answer can only be \"yes\" or \"no\".<|im_end|>\n<|im_start|>user\n<Instruct>: \
    Given a web search query, retrieve relevant passages that answer the query\n<Query>: {query}\n<Document>: \
    {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n";

/// What a file's model is for, if not for writing.
#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Purpose {
    Embedding(Pooling),
    Reranking,
}

#[derive(Clone, Copy, PartialEq)]
pub(crate) enum Pooling {
    Mean,
    First,
    Last,
}

impl Purpose {
    pub fn of(file: &Gguf) -> Result<Option<Self>> {
        let metadata = file.metadata();
        let architecture: &str = metadata.required("general.architecture")?;
        let name = metadata.optional::<&str>("general.name")?.unwrap_or_default();
        if file.tensor("cls.output.weight").is_some()
            || architecture == "qwen3" && name.to_lowercase().contains("rerank")
        {
            return Ok(Some(Self::Reranking));
        }
        let is_encoder = metadata.optional(&format!("{architecture}.attention.causal"))? == Some(false);
        Ok(Some(Self::Embedding(match metadata.optional::<u32>(&format!("{architecture}.pooling_type"))? {
            None | Some(0) if !is_encoder => return Ok(None),
            // An encoder that states none is read as sentence-transformers would read it.
            None | Some(0 | 1) => Pooling::Mean,
            Some(2) => Pooling::First,
            Some(3) => Pooling::Last,
            Some(other) => {
                return Err(Error::Unsupported(format!(
                    "the pooling_type {other}, with no classifier, is not supported"
                )));
            }
        })))
    }
}

/// Turns texts into embeddings, or scores documents for a query. A result's bits depend only on its own input.
pub struct Embedder<'m> {
    /// Whether an input that does not fit loses its end. If not, it is an [`Error::ContextFull`].
    pub cuts_long_inputs: bool,
    model: &'m Model,
    tokenizer: &'m Tokenizer,
    purpose: Purpose,
    pub(crate) most_tokens: usize,
}

/// The tokens of one text, or of a query and a document.
pub(crate) struct Input {
    pub ids: Vec<u32>,
    pub was_cut: bool,
}

impl<'m> Embedder<'m> {
    /// Fails for a model that is neither an embedder nor a reranker.
    pub fn new(model: &'m Model) -> Result<Self> {
        let purpose = Purpose::of(model.file())?.ok_or_else(|| {
            let problem =
                "the model writes text, and its file states no pooling; use an embedder or a reranker, such as";
            Error::Unsupported(format!("{problem} sentence-transformers/all-MiniLM-L6-v2:F16"))
        })?;
        let most_tokens = if model.looks_ahead { model.context.min(model.options.batch) } else { model.context };
        Ok(Self { cuts_long_inputs: false, model, tokenizer: model.tokenizer()?, purpose, most_tokens })
    }

    /// For each text, [`Model::width`] values of unit length.
    pub fn embed(&self, texts: &[impl AsRef<str>]) -> Result<Vec<Vec<f32>>> {
        self.run_all(texts.iter().map(|text| self.text(text.as_ref())).collect::<Result<_>>()?)
    }

    /// For each document, a score that is higher the better it answers `query`: the model's logit, or the probability of
    /// "yes" if it has two.
    pub fn rank(&self, query: &str, documents: &[impl AsRef<str>]) -> Result<Vec<f32>> {
        Ok(self.run_all(documents.iter().map(|text| self.pair(query, text.as_ref())).collect::<Result<_>>()?)?.concat())
    }

    fn run_all(&self, inputs: Vec<Input>) -> Result<Vec<Vec<f32>>> {
        if let cut @ 1.. = inputs.iter().filter(|input| input.was_cut).count() {
            tracing::warn!("{cut} input(s) were cut to {} tokens", self.most_tokens);
        }
        let mut results = Vec::new();
        while results.len() < inputs.len() {
            results.extend(self.run_some(&inputs[results.len()..])?);
        }
        Ok(results)
    }

    /// Tokenizing may give up past this.
    fn most_read(&self) -> usize {
        if self.cuts_long_inputs { usize::MAX } else { self.most_tokens }
    }

    /// The last `closing` tokens are kept in any case.
    fn fit(&self, mut ids: Vec<u32>, closing: usize) -> Result<Input> {
        let (needed, context) = (ids.len(), self.most_tokens);
        if needed == 0 {
            return Err(Error::BadInput("an input is empty, and the model adds no token to it".into()));
        }
        if needed > context {
            if !self.cuts_long_inputs || closing >= context {
                return Err(Error::ContextFull { needed, context });
            }
            ids.drain(context - closing..needed - closing);
            ids.shrink_to_fit();
        }
        Ok(Input { ids, was_cut: needed > context })
    }

    /// Tokens that the caller has made, to which none are added.
    pub(crate) fn tokens(&self, ids: Vec<u32>, closing: usize) -> Result<Input> {
        if self.purpose == Purpose::Reranking {
            return Err(Error::Unsupported(
                "the model is a reranker, so it needs a query and gives no embeddings".into(),
            ));
        }
        self.fit(ids, closing)
    }

    pub(crate) fn text(&self, text: &str) -> Result<Input> {
        let mut ids = self.tokenizer.encode_raw_prompt_within(text, self.most_read())?;
        let is_closed =
            self.is_bert() || self.model.file.metadata().optional("tokenizer.ggml.add_eos_token")? == Some(true);
        let closing = self.tokenizer.eos().filter(|_| is_closed);
        ids.extend(closing);
        self.tokens(ids, closing.iter().len())
    }

    /// Only the document is ever cut.
    pub(crate) fn pair(&self, query: &str, document: &str) -> Result<Input> {
        if self.purpose != Purpose::Reranking {
            return Err(Error::Unsupported("the model is an embedder, and gives no scores; use a reranker".into()));
        }
        let (tokenizer, end) = (self.tokenizer, self.tokenizer.eos());
        let form = self.model.file.metadata().optional("tokenizer.chat_template.rerank")?.unwrap_or(QWEN_FORM);
        let encode = |document: &str, most| {
            if self.is_bert() {
                let [query, document] = [query, document].map(|text| tokenizer.encode_raw_prompt_within(text, most));
                let after_opener = document?.into_iter().skip(tokenizer.adds_bos().into());
                return Ok(query?.into_iter().chain(end).chain(after_opener).chain(end).collect());
            }
            let fill =
                |run: &str| Vec::from_iter(run.split(DOCUMENT).map(|part| part.replace(QUERY, query))).join(document);
            tokenizer.encode_form(form, |run| Cow::Owned(fill(run)), most)
        };
        let ids = encode(document, self.most_read())?;
        if ids.len() <= self.most_tokens {
            return self.fit(ids, 0);
        }
        let bare = encode("", self.most_tokens)?;
        if bare.len() >= self.most_tokens {
            return Err(Error::ContextFull { needed: ids.len(), context: self.most_tokens });
        }
        let after_document = form.rsplit(DOCUMENT).next().unwrap_or_default();
        let closing = match self.is_bert() {
            true => end.iter().len(),
            false => tokenizer.encode_markup(after_document)?.len() - usize::from(tokenizer.adds_bos()),
        };
        self.fit(ids, closing)
    }

    fn is_bert(&self) -> bool {
        self.model.network.places.is_some()
    }

    /// The results of the first inputs: as many as fill one pass, and at least one.
    pub(crate) fn run_some(&self, inputs: &[Input]) -> Result<Vec<Vec<f32>>> {
        let (model, mut tokens) = (self.model, 0);
        let fitting = inputs.iter().take_while(|input| {
            tokens += input.ids.len();
            tokens <= model.options.batch
        });
        let inputs = &inputs[..fitting.count().max(1)];
        let pooling = match self.purpose {
            Purpose::Embedding(pooling) => pooling,
            Purpose::Reranking if model.looks_ahead => Pooling::First,
            Purpose::Reranking => Pooling::Last,
        };
        let wanted = if pooling == Pooling::Last { Logits::Last } else { Logits::All };
        let (mut sequences, mut rows) = (Vec::from_iter(inputs.iter().map(|_| model.sequence())), Vec::new());
        let steps = sequences.iter_mut().zip(inputs).map(|(sequence, input)| Step::new(sequence, &input.ids, wanted));
        let (steps, classifier) = (&mut Vec::from_iter(steps), model.network.classifier.as_ref());
        if self.purpose == Purpose::Reranking && classifier.is_none() {
            let lacking = || Error::BadModel("the reranker's vocabulary lacks `yes` or `no`".into());
            let [yes, no] = ["yes", "no"].map(|word| self.tokenizer.token_id(word).map(|id| id as usize));
            let (yes, no) = yes.zip(no).ok_or_else(lacking)?;
            model.forward(steps, &mut rows)?;
            return Ok(rows
                .chunks(model.vocabulary())
                .map(|logits| vec![probability(logits[yes], logits[no])])
                .collect());
        }

        model.forward_hidden(steps, &mut rows)?;
        let (width, mut rest) = (model.width(), rows.as_slice());
        let finish = |input: &Input| {
            let own;
            (own, rest) = rest.split_at(width * if pooling == Pooling::Last { 1 } else { input.ids.len() });
            let mut row = own[..width].to_vec();
            for later in own.chunks_exact(width).skip(1).filter(|_| pooling == Pooling::Mean) {
                row.iter_mut().zip(later).for_each(|(sum, value)| *sum += value);
            }
            classifier.map_or_else(|| Ok(of_unit_length(&row)), |classifier| Ok(vec![self.score(classifier, &row)?]))
        };
        inputs.iter().map(finish).collect()
    }

    fn score(&self, classifier: &Classifier, row: &[f32]) -> Result<f32> {
        match classifier.scores(row)[..] {
            [logit] if logit.is_finite() => Ok(logit),
            // BERT's labels are "no" and "yes", and Qwen's the other way round.
            [no, yes] if self.is_bert() && (yes - no).is_finite() => Ok(probability(yes, no)),
            [yes, no] if (yes - no).is_finite() => Ok(probability(yes, no)),
            [_] | [_, _] => Err(Error::BadModel("the score is not finite, so the weights are damaged".into())),
            _ => Err(Error::Unsupported(format!(
                "the model has {} labels, and a reranker has 1 or 2",
                classifier.labels()
            ))),
        }
    }
}

fn probability(yes: f32, no: f32) -> f32 {
    1.0 / (1.0 + libm::expf(no - yes))
}

/// The squares are summed in f64, in order. A row of zeros stays so.
pub(crate) fn of_unit_length(row: &[f32]) -> Vec<f32> {
    let length = row.iter().map(|&value| f64::from(value) * f64::from(value)).sum::<f64>().sqrt();
    row.iter().map(|&value| (f64::from(value) / length.max(f64::MIN_POSITIVE)) as f32).collect()
}
