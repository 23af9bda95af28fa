//! A loaded model and the requests that it is answering. Whoever polls one of them advances them all.

use std::collections::HashMap;
use std::path::PathBuf;
use std::sync::mpsc::{Receiver, Sender, channel};
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use pyo3::prelude::*;
use pyo3::types::PyByteArray;
use serde_json::json;
use widelane::text::ChatTemplate;
use widelane::{Answer, Batch, Embedder, EngineOptions, Error, Event, Logits, Model, Result, Step, import};

use crate::{detached, exception, on_thread, options};

const TEXTS_BETWEEN_SIGNAL_CHECKS: usize = 16;

#[pyclass(frozen)]
pub struct Engine {
    /// It borrows from `model`, so it comes first, to be dropped first.
    work: Mutex<Work>,
    model: Arc<Model>,
    give_up: Sender<usize>,
}

/// Stands for a request. However Python loses it, even to Ctrl-C as it is returned, the request takes no further pass.
#[pyclass(frozen)]
pub struct Ticket {
    number: usize,
    give_up: Sender<usize>,
}

impl Drop for Ticket {
    fn drop(&mut self) {
        // This fails only if the engine has gone too.
        let _ = self.give_up.send(self.number);
    }
}

struct Work {
    batch: Batch<'static>,
    /// By the number of the request.
    news: HashMap<usize, News>,
    /// The numbers of tickets that have been dropped.
    given_up: Receiver<usize>,
}

/// What a request's owner has not yet been told.
#[derive(Default)]
struct News {
    /// Each is `text` or `reasoning`, and more of it.
    pieces: Vec<(&'static str, String)>,
    answer: Option<Result<Answer>>,
}

impl Engine {
    fn load(name: &str, options: &str, template: Option<&str>) -> Result<Self> {
        let options = options::load_options(options)?;
        let model = Arc::new(Model::load(import::resolve(name)?, &options)?);
        // SAFETY: the model does not move or change. Only `batch` holds the reference, which gives it to nobody, and
        // `batch` is dropped before `model` both in this function and in the engine.
        let borrowed: &'static Model = unsafe { &*Arc::as_ptr(&model) };
        let mut batch = Batch::new(borrowed, None, &EngineOptions::default())?;
        if let Some(source) = template {
            batch.set_chat_template(ChatTemplate::from_source(source, model.file().metadata())?);
        }
        let (give_up, given_up) = channel();
        Ok(Self { work: Mutex::new(Work { batch, news: HashMap::new(), given_up }), model, give_up })
    }

    /// This may wait for a whole pass, so call it without the GIL.
    fn work(&self) -> MutexGuard<'_, Work> {
        self.work.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl Engine {
    #[new]
    #[pyo3(signature = (name, options, template))]
    fn new(python: Python<'_>, name: String, options: String, template: Option<String>) -> PyResult<Self> {
        on_thread(python, move || Self::load(&name, &options, template.as_deref()))
    }

    #[getter]
    fn path(&self) -> PathBuf {
        self.model.file().path().to_owned()
    }

    #[getter]
    fn context(&self) -> usize {
        self.model.context()
    }

    #[getter]
    fn vocabulary(&self) -> usize {
        self.model.vocabulary()
    }

    #[getter]
    fn width(&self) -> usize {
        self.model.width()
    }

    /// Starts a request.
    fn submit(&self, python: Python<'_>, request: &str) -> PyResult<Ticket> {
        detached(python, || {
            let request = options::request(request)?;
            Ok(Ticket { number: self.work().batch.push(&request)?, give_up: self.give_up.clone() })
        })
    }

    /// Runs one pass.
    fn step(&self, python: Python<'_>) -> PyResult<()> {
        detached(python, || {
            let Work { batch, news, given_up } = &mut *self.work();
            for number in given_up.try_iter() {
                batch.cancel(number);
                news.remove(&number);
            }
            let ended = batch.step(|number, event| match event {
                Event::Text(text) => news.entry(number).or_default().pieces.push(("text", text.clone())),
                Event::Reasoning(text) => news.entry(number).or_default().pieces.push(("reasoning", text.clone())),
                _ => {}
            });
            for (number, answer) in ended {
                news.entry(number).or_default().answer = Some(answer);
            }
            Ok(())
        })
    }

    /// The pieces that a request has gained, and its answer if it has ended.
    #[expect(clippy::type_complexity, reason = "it is the tuple that Python unpacks")]
    fn take_news(
        &self,
        python: Python<'_>,
        ticket: &Ticket,
    ) -> PyResult<(Vec<(&'static str, String)>, Option<String>)> {
        detached(python, || {
            let News { pieces, answer } = self.work().news.remove(&ticket.number).unwrap_or_default();
            Ok((pieces, answer.transpose()?.as_ref().map(describe)))
        })
    }

    /// A row of native-endian f32 for each id.
    fn logits<'py>(&self, python: Python<'py>, ids: Vec<u32>) -> PyResult<Bound<'py, PyByteArray>> {
        let (model, row_bytes) = (&*self.model, self.model.vocabulary() * size_of::<f32>());
        if ids.len() > model.context() {
            return Err(exception(Error::ContextFull { needed: ids.len(), context: model.context() }));
        }
        let (batch, mut sequence, mut rows) = (model.options().batch, model.sequence(), Vec::new());
        PyByteArray::new_with(python, ids.len() * row_bytes, |all| {
            for (ids, out) in ids.chunks(batch).zip(all.chunks_mut(batch * row_bytes)) {
                detached(python, || {
                    model.forward(&mut [Step::new(&mut sequence, ids, Logits::All)], &mut rows)?;
                    out.copy_from_slice(bytemuck::cast_slice(&rows));
                    Ok(())
                })?;
                python.check_signals()?;
            }
            Ok(())
        })
    }

    /// Native-endian f32: an embedding of each text, or its score for `query`.
    fn embed<'py>(
        &self,
        python: Python<'py>,
        texts: Vec<String>,
        query: Option<&str>,
        truncate: bool,
    ) -> PyResult<Bound<'py, PyByteArray>> {
        let mut embedder = detached(python, || Embedder::new(&self.model))?;
        embedder.cuts_long_inputs = truncate;
        let mut values = Vec::new();
        for texts in texts.chunks(TEXTS_BETWEEN_SIGNAL_CHECKS) {
            values.extend(detached(python, || match query {
                Some(query) => embedder.rank(query, texts),
                None => Ok(embedder.embed(texts)?.concat()),
            })?);
            python.check_signals()?;
        }
        Ok(PyByteArray::new(python, bytemuck::cast_slice(&values)))
    }

    fn tokenize(&self, python: Python<'_>, text: &str) -> PyResult<Vec<u32>> {
        detached(python, || self.model.tokenizer()?.encode(text))
    }

    fn detokenize(&self, python: Python<'_>, ids: Vec<u32>) -> PyResult<String> {
        detached(python, || {
            let tokenizer = self.model.tokenizer()?;
            match ids.iter().find(|&&id| id as usize >= tokenizer.len()) {
                Some(id) => Err(Error::BadInput(format!("the id {id} is past the vocabulary of {}", tokenizer.len()))),
                None => Ok(tokenizer.decode(&ids)),
            }
        })
    }
}

/// The fields of Python's `Answer`.
fn describe(answer: &Answer) -> String {
    let fields = json!({
        "text": answer.text,
        "reasoning": answer.reasoning,
        "tool_calls": answer.tool_calls,
        "message": answer.message(),
        "ids": answer.ids,
        "finish_reason": answer.finish_reason,
        "prompt_tokens": answer.prompt_tokens,
        "cached_tokens": answer.cached_tokens,
        "prefill_seconds": answer.prefill_time.as_secs_f64(),
        "decode_seconds": answer.decode_time.as_secs_f64(),
    });
    fields.to_string()
}
