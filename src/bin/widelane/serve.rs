//! `widelane serve`

mod log;

use std::net::TcpListener;
use std::sync::Arc;
use std::time::Duration;

use widelane::server::{OnDemandOptions, Server, ServerOptions};

pub use self::log::Log;
use crate::engine_flags::EngineFlags;
use crate::model_flags::{ModelFlags, at_least_one};
use crate::output::{Failure, Outcome};
use crate::prompt::TemplateFlag;

#[derive(clap::Args)]
#[command(after_help = "\
Examples:
  widelane serve -m HuggingFaceTB/SmolLM3-3B
  widelane serve --models --host 0.0.0.0 --api-key SECRET")]
pub struct Args {
    /// The address to listen on; 0.0.0.0 is every one
    #[arg(long, default_value = "127.0.0.1")]
    host: String,
    /// The port; 0 takes any that is free
    #[arg(long, default_value_t = 8080)]
    port: u16,
    /// The key that requests must send, as a bearer token or as x-api-key
    #[arg(long, env = "WIDELANE_API_KEY", hide_env_values = true, value_parser = api_key)]
    api_key: Option<String>,
    /// Let this site's pages, such as https://example.com, call the server, as localhost's can; * is any. May be repeated
    #[arg(long, value_name = "ORIGIN", value_delimiter = ',')]
    allow_origin: Vec<String>,
    /// The model's name in replies [default: that of its file]
    #[arg(long)]
    name: Option<String>,
    /// Serve every cached model by name, each loaded when it is asked for; -m is then for requests that name none
    #[arg(long, conflicts_with_all = ["name", "draft", "chat_template_file"])]
    models: bool,
    /// With --models, how long a model stays loaded with no request
    #[arg(long, value_name = "SECONDS", default_value = "300", value_parser = seconds, requires = "models")]
    unload_after: Duration,
    /// How many answers are written at once
    #[arg(long, default_value_t = ServerOptions::default().parallel, value_parser = at_least_one)]
    parallel: usize,
    /// How many more requests may wait; the next gets 429
    #[arg(long, default_value_t = ServerOptions::default().queue)]
    queue: usize,
    /// The largest request; a larger gets 413
    #[arg(long, value_name = "BYTES", default_value_t = ServerOptions::default().body_bytes)]
    max_body: usize,
    /// How long a stream may be silent before something is sent to keep it open
    #[arg(long, value_name = "SECONDS", default_value = "5", value_parser = seconds)]
    keep_alive: Duration,
    /// How long a client may neither send nor read before its connection is closed
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    idle_timeout: Duration,
    /// How long answers may go on after SIGTERM or Ctrl-C
    #[arg(long, value_name = "SECONDS", default_value = "30", value_parser = seconds)]
    grace: Duration,
    #[command(flatten)]
    template: TemplateFlag,
    #[command(flatten)]
    engine: EngineFlags,
    #[command(flatten)]
    model: ModelFlags,
}

fn api_key(text: &str) -> Result<String, &'static str> {
    let valid = !text.is_empty() && text.bytes().all(|byte| byte.is_ascii_graphic());
    valid.then(|| text.to_owned()).ok_or("expected ASCII with no spaces, as an HTTP header can carry")
}

fn seconds(text: &str) -> Result<Duration, &'static str> {
    let seconds = text.parse().ok().filter(|seconds| (0.001..=86_400.0).contains(seconds));
    seconds.map(Duration::from_secs_f64).ok_or("expected seconds, from 0.001 to 86400")
}

pub fn main(args: Args) -> Outcome {
    let mut options = ServerOptions::default();
    (options.name, options.api_key, options.engine) = (args.name, args.api_key, args.engine.options()?);
    (options.parallel, options.queue, options.body_bytes) = (args.parallel, args.queue, args.max_body);
    (options.keep_alive, options.idle_timeout, options.grace) = (args.keep_alive, args.idle_timeout, args.grace);
    (options.allowed_origins, options.stop_on_signals) = (args.allow_origin, true);
    let template = args.template.read()?;
    // A port that is taken is found now, not after a download.
    let listener = TcpListener::bind((args.host.as_str(), args.port)).map_err(|error| {
        Failure::Error(format!(
            "cannot listen on {}:{}: {error}; choose another --host or --port",
            args.host, args.port
        ))
    })?;
    if args.models {
        let mut models = OnDemandOptions::default();
        (models.load, models.unload_after) = (args.engine.load_options(&args.model), args.unload_after);
        models.default_model = args.model.names_model().then(|| args.model.path()).transpose()?;
        let _log = start_log()?;
        return Ok(Server::start_on_demand(&models, listener, &options)?.wait()?);
    }
    let (model, draft) = args.engine.load(&args.model)?;
    options.chat_template = template.compile(model.file().metadata())?;
    let _log = start_log()?;
    Ok(Server::start(Arc::new(model), draft.map(Arc::new), listener, &options)?.wait()?)
}

fn start_log() -> Outcome<log::Queue> {
    log::Queue::start().map_err(|error| Failure::Error(format!("cannot start the log: {error}")))
}
