//! The `widelane` command. Results go to standard output; progress, logs and timings go to standard error.

mod bench;
mod chat;
mod dispatch_report;
mod embed;
mod engine_flags;
mod inspect;
mod logits;
mod model_flags;
mod models;
mod output;
mod perplexity;
mod prompt;
mod quantize;
mod run;
mod sampling_flags;
mod serve;
mod tokenize;

use std::path::PathBuf;
use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};

use self::output::{Failure, Outcome, print};

#[derive(Parser)]
#[command(version, about, args_override_self = true)]
#[command(after_help = "\
Examples:
  widelane run \"Why is the sky blue?\"
  cat invoice.txt | widelane run \"Who is the customer?\"
  widelane chat unsloth/Qwen3-4B-GGUF
  widelane serve --port 8080

`widelane COMMAND -h` shows a command's flags, with examples.")]
struct Cli {
    #[command(subcommand)]
    command: Command,
    /// Log each tensor's kernel, and other details
    #[arg(short, long, global = true)]
    verbose: bool,
}

#[derive(Subcommand)]
enum Command {
    /// Answer a prompt, or each line of the input
    Run(run::Args),
    /// Have a conversation in the terminal
    Chat(chat::Args),
    /// Serve OpenAI's, Anthropic's and ollama's APIs over HTTP
    Serve(serve::Args),
    /// Print each line's embedding as a JSON array, or its score for a query
    Embed(embed::Args),
    /// Download or convert a model into the cache, and print its path
    Pull(models::PullArgs),
    /// Show the cached models, and those that ollama has pulled
    #[command(alias = "ls")]
    List(models::ListArgs),
    /// Delete a model from the cache
    #[command(aliases = ["remove", "delete"])]
    Rm(models::RemoveArgs),
    /// Run a short prefill and decode, and show which kernels ran
    DispatchReport(dispatch_report::Args),
    /// Measure prefill and decode speed
    Bench(bench::Args),
    /// Write the logits of token ids to a .npy file, and print their SHA-256
    Logits(logits::Args),
    /// Print a prompt's token ids
    Tokenize(tokenize::Args),
    /// Measure perplexity on a text
    Perplexity(perplexity::Args),
    /// Convert safetensors or GGUF to a quantised GGUF
    Quantize(quantize::Args),
    /// Say whether a model runs here, with tools and thinking, and show its metadata and tensor types
    #[command(alias = "show")]
    Inspect(inspect::Args),
    /// Print a shell's script for completing these commands
    Completions { shell: clap_complete::Shell },
    /// Print the manual page, in roff
    Man {
        /// Write a page for each command into this folder instead
        #[arg(short, long, value_name = "DIR")]
        output: Option<PathBuf>,
    },
}

fn main() -> ExitCode {
    let cli = Cli::parse();
    output::start_log(cli.verbose);
    let outcome = match cli.command {
        Command::Run(args) => run::main(args),
        Command::Chat(args) => chat::main(args),
        Command::Serve(args) => serve::main(args),
        Command::Embed(args) => embed::main(args),
        Command::Pull(args) => models::pull(args),
        Command::List(args) => models::list(args),
        Command::Rm(args) => models::remove(args),
        Command::DispatchReport(args) => dispatch_report::main(args),
        Command::Bench(args) => bench::main(args),
        Command::Logits(args) => logits::main(args),
        Command::Tokenize(args) => tokenize::main(args),
        Command::Perplexity(args) => perplexity::main(args),
        Command::Quantize(args) => quantize::main(args),
        Command::Inspect(args) => inspect::main(args),
        Command::Completions { shell } => completions(shell),
        Command::Man { output } => man(output),
    };
    outcome.map_or_else(Failure::report, |()| ExitCode::SUCCESS)
}

fn completions(shell: clap_complete::Shell) -> Outcome {
    let mut script = Vec::new();
    clap_complete::generate(shell, &mut Cli::command(), "widelane", &mut script);
    print(&String::from_utf8_lossy(&script))
}

fn man(folder: Option<PathBuf>) -> Outcome {
    if let Some(folder) = folder {
        let written = std::fs::create_dir_all(&folder).and_then(|()| clap_mangen::generate_to(Cli::command(), &folder));
        return written.map_err(Failure::with_file("write to", &folder));
    }
    let mut page = Vec::new();
    clap_mangen::Man::new(Cli::command()).render(&mut page).map_err(|error| Failure::Error(error.to_string()))?;
    print(&String::from_utf8_lossy(&page))
}
