//! What guessing tokens gains or costs on real text, with SmolLM2-135M-Instruct or the hub model that
//! `KVLODGE_BENCH_MODEL` names.
//!
//! Whole runs vary by more than the effect. So this counts the engine's steps exactly, and weighs them by the time that
//! a step of each size takes. Guesses do not change an answer, so the steps without them follow from its length.

mod recorder;
mod steps;
mod texts;

use kvlodge_backend::Token;
use kvlodge_model::{Config, Kernels, KvDtype, Options, Quantization};
use kvlodge_text::{Conversation, Message, Processor, Role, Scope};

use crate::recorder::Recorder;
use crate::steps::{Costs, Step};

/// A guess costs more in a long sequence, since it attends to all of it.
const CONTEXTS: [usize; 2] = [256, 2048];

struct Case {
    label: String,
    guessing: Vec<Step>,
    plain: Vec<Step>,
}

impl Case {
    fn record(recorder: &Recorder, name: &str, prompts: &[Vec<Token>], temperature: f32, streams: usize) -> Self {
        let (mut guessing, mut plain) = (Vec::new(), Vec::new());
        for record in prompts.chunks(streams).map(|together| recorder.answer(together, temperature)) {
            plain.extend(Step::without_guesses(&record.tokens));
            guessing.extend(record.steps);
        }
        Self { label: format!("{name:<20} {temperature:>11} {streams:>7}"), guessing, plain }
    }

    fn print(&self, costs: &[Costs]) {
        let tokens: usize = self.plain.iter().map(|step| step.rows).sum();
        let guesses: usize = self.guessing.iter().map(|step| step.rows - step.streams).sum();
        let right = tokens - self.guessing.iter().map(|step| step.streams).sum::<usize>();
        print!("{} {tokens:>6} {guesses:>7} {right:>5}", self.label);
        for costs in costs {
            let [without, with] = [&self.plain, &self.guessing].map(|steps| tokens as f64 / costs.seconds(steps));
            print!(" | {without:>7.1} {with:>7.1} {:>+6.1}%", 100.0 * (with / without - 1.0));
        }
        println!();
    }
}

fn tokenize(processor: &Processor, question: String) -> Vec<Token> {
    let conversation = Conversation { messages: vec![Message::text(Role::User, question)], ..Conversation::default() };
    processor.chat(&conversation, Scope { owner: &[], context: 2048 }).unwrap().tokens
}

fn main() {
    let repo = std::env::var("KVLODGE_BENCH_MODEL").unwrap_or("HuggingFaceTB/SmolLM2-135M-Instruct".into());
    let (folder, threads) = (kvlodge_tests::model(&repo), std::thread::available_parallelism().unwrap().get());
    let (config, kernels) = (Config::read(&folder).unwrap(), Kernels::chosen().unwrap());
    let processor = Processor::load(&folder, config.end_tokens(), None).unwrap();

    for quantization in [Quantization::None, Quantization::Int8] {
        let options = Options { blocks: 1024, block_size: 16, threads, quantization, kv_dtype: KvDtype::Bf16, kernels };
        let backend = kvlodge_model::load(&folder, &config, &options).unwrap().backend;
        let (recorder, mut cases) = (Recorder::new(backend, processor.end_tokens()), Vec::new());
        for (name, questions) in texts::workloads() {
            let prompts = questions.map(|question| tokenize(&processor, question));
            for (temperature, streams) in [(0.0, 1), (0.0, 4), (1.0, 1), (1.0, 4)] {
                cases.push(Case::record(&recorder, name, &prompts, temperature, streams));
            }
        }
        let steps = || cases.iter().flat_map(|case| case.guessing.iter().chain(&case.plain)).copied();
        let costs = recorder.finish(|backend| CONTEXTS.map(|context| Costs::measure(backend, context, steps())));

        println!(
            "\nQuantization {quantization:?}. Tokens a second, with steps timed at contexts of {CONTEXTS:?} tokens"
        );
        let speeds = " | without    with    gain".repeat(CONTEXTS.len());
        println!("{:<20} temperature streams tokens guesses right{speeds}", "");
        cases.iter().for_each(|case| case.print(&costs));
    }
}
