//! Holds a choice to a JSON schema or a tool call, with llguidance.

use std::fmt::Write;
use std::sync::{Arc, OnceLock};
use std::thread;

use kvlodge_backend::{Constraint, Token};
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, SimpleVob, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use parking_lot::Mutex;
use serde_json::json;

use crate::parser::{CallRules, Thinking};
use crate::schema::Schemas;
use crate::style::{ARGS, CALL_ID, CallFormat, TAG_CLOSE};
use crate::vocabulary::Vocabulary;
use crate::{Error, ResponseFormat, Tool};

/// llguidance recurses through references and properties, as deep as a schema is long. Unused pages cost nothing.
const COMPILER_STACK_BYTES: usize = 256 << 20;

/// What an answer must be.
pub struct Demand<'a> {
    pub format: &'a ResponseFormat,
    pub calls: Option<(&'a CallRules, &'a [&'a Tool])>,
    /// It need not be a call.
    pub may_answer: bool,
    pub thinking: Option<Thinking>,
}

pub struct Grammars {
    vocabulary: Arc<Vocabulary>,
    /// Built on first use, since many deployments never constrain an answer.
    factory: OnceLock<Result<ParserFactory, String>>,
}

impl Grammars {
    pub fn new(vocabulary: Arc<Vocabulary>) -> Self {
        Self { vocabulary, factory: OnceLock::new() }
    }

    /// Gives `None` where any text will do.
    pub fn compile(&self, demand: &Demand) -> Result<Option<Grammar>, Error> {
        let mut schemas = Schemas::default();
        let answer = match demand.format {
            _ if !demand.may_answer => None,
            ResponseFormat::Text => return Ok(None),
            ResponseFormat::JsonObject => Some(schemas.rule(json!({"type": "object"}), true)?),
            ResponseFormat::JsonSchema(schema) => Some(schemas.rule(schema.clone(), true)?),
        };
        let tags = demand.thinking.and_then(|thinking| {
            let (open, close) = (self.vocabulary.added(thinking.open)?, self.vocabulary.added(thinking.close)?);
            Some(if thinking.begun { Phase::Thinking { close } } else { Phase::MayThink { open, close } })
        });

        let mut rules = String::new();
        let mut choices = Vec::new();
        if let Some(answer) = answer {
            _ = writeln!(rules, "answer: {answer}");
            choices.push("answer");
        }
        if let Some((calls, tools)) = demand.calls {
            rules += &self.call_rules(calls, tools, &mut schemas)?;
            choices.push("calls");
        }
        let gap = if tags.is_some() { r#""\n\n"? "# } else { "" };
        let lark = format!("start: {gap}({})\n{rules}", choices.join(" | "));

        let factory = self.factory.get_or_init(|| self.factory()).as_ref().map_err(Error::invalid)?;
        let compile = || factory.create_parser(TopLevelGrammar::from_lark(lark));
        let parser = thread::scope(|scope| {
            let compiler = thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, compile);
            compiler.map_err(Error::invalid)?.join().map_err(|_| Error::Schema("it cannot be compiled".into()))
        });
        let mut matcher = Matcher::new(parser?);
        // The first mask finds a schema that nothing satisfies, before the request is taken.
        matcher.compute_mask().map_err(|cause| Error::Schema(first_line(&cause)))?;
        let (vocabulary, phase) = (self.vocabulary.clone(), tags.unwrap_or(Phase::Answering));
        Ok(Some(Grammar { matcher: Mutex::new(matcher), vocabulary, phase }))
    }

    /// Calls are spelled as the templates spell them, so that they stay cached when they are sent back.
    fn call_rules(&self, calls: &CallRules, tools: &[&Tool], schemas: &mut Schemas) -> Result<String, Error> {
        let opener = self.literal(calls.format.opener());
        let mut rules = String::new();
        let mut each = Vec::new();
        for (index, tool) in tools.iter().enumerate() {
            _ = writeln!(rules, "arguments_{index}: {}", schemas.arguments_rule(tool)?);
            let name = &tool.name;
            let head = |key: &str| json!(format!(r#"{{"name": "{name}", "{key}": "#));
            each.push(match calls.format {
                CallFormat::Tagged | CallFormat::Listed => format!(r#"{} arguments_{index} "}}""#, head("arguments")),
                CallFormat::Bare => format!(r#"{} arguments_{index} "}}""#, head("parameters")),
                CallFormat::Named { with_id } => {
                    let id =
                        if with_id { format!("{} /[a-zA-Z0-9]{{9}}/", self.literal(CALL_ID)) } else { String::new() };
                    format!("{} {id} {} arguments_{index}", json!(name), self.literal(ARGS))
                }
            });
        }
        let more =
            |separator: &str, item: &str| if calls.single { String::new() } else { format!("({separator} {item})*") };
        let all = match calls.format {
            CallFormat::Tagged => {
                let one = format!(r#"{opener} "\n" call "\n" {}"#, self.literal(TAG_CLOSE));
                format!("{one} {}", more(r#""\n""#, &one))
            }
            // Llama's templates raise on a turn with several calls.
            CallFormat::Bare => "call".to_owned(),
            CallFormat::Listed => format!(r#"{opener} " "? "[" call {} "]""#, more(r#"", ""#, "call")),
            CallFormat::Named { .. } => format!("{opener} call {}", more(&opener, "call")),
        };
        Ok(format!("calls: {all}\ncall: {}\n{rules}", each.join(" | ")))
    }

    /// Text of a grammar never matches a control token, which is named by its id.
    fn literal(&self, marker: &str) -> String {
        match self.vocabulary.added(marker).filter(|&token| self.vocabulary.is_control(token)) {
            Some(token) => format!("<[{token}]>"),
            None => json!(marker).to_string(),
        }
    }

    fn factory(&self) -> Result<ParserFactory, String> {
        let ends = self.vocabulary.end_tokens();
        let &end = ends.first().ok_or("this model has no end token, so its output cannot be constrained")?;
        let word = |(token, bytes): (Token, &[u8])| {
            let is_text = !self.vocabulary.is_control(token) && !ends.contains(&token);
            if is_text { bytes.to_vec() } else { [&[TokTrie::SPECIAL_TOKEN_MARKER], bytes].concat() }
        };
        let words: Vec<_> = self.vocabulary.iter().map(word).collect();
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, end), &words).with_eos_tokens(ends);
        let tokens: TokEnv = Arc::new(ApproximateTokEnv::new(trie));
        let mut factory = ParserFactory::new_simple(&tokens).map_err(|cause| cause.to_string())?;
        // Its logs and long errors would quote what was generated.
        factory.quiet().limits_mut().verbose_errors = false;
        Ok(factory)
    }
}

/// The rest of llguidance's message quotes the grammar, or speaks of options that a client cannot set.
fn first_line(cause: &impl ToString) -> String {
    let text = cause.to_string();
    let line = text.lines().next().unwrap_or_default().trim_end_matches(':');
    match line.rsplit_once("failed to compile JSON schema: ").map_or(line, |(_, cause)| cause) {
        "NoExtensionBias" => "nothing satisfies it".into(),
        cause if cause.starts_with("panic") => "it is too large or complex".into(),
        cause if cause.starts_with("oneOf") => "the choices of `oneOf` may overlap: use `anyOf`".into(),
        cause if cause.starts_with("Unable to determine if regex") => "its patterns are too complex".into(),
        cause => format!("{cause:.300}"),
    }
}

/// A model that reasons may do so freely first.
#[derive(Clone, Copy)]
enum Phase {
    MayThink { open: Token, close: Token },
    Thinking { close: Token },
    Answering,
}

pub struct Grammar {
    matcher: Mutex<Matcher>,
    vocabulary: Arc<Vocabulary>,
    phase: Phase,
}

impl Grammar {
    pub fn allows_thinking(&self) -> bool {
        !matches!(self.phase, Phase::Answering)
    }

    pub fn start(&self) -> Box<dyn Constraint> {
        Box::new(Progress {
            matcher: self.matcher.lock().deep_clone(),
            vocabulary: self.vocabulary.clone(),
            phase: self.phase,
        })
    }
}

struct Progress {
    matcher: Matcher,
    vocabulary: Arc<Vocabulary>,
    phase: Phase,
}

impl Constraint for Progress {
    fn mask(&mut self, logits: &mut [f32]) -> Result<(), String> {
        if let Phase::Thinking { .. } = self.phase {
            for &end in self.vocabulary.end_tokens() {
                logits.get_mut(end as usize).into_iter().for_each(|logit| *logit = f32::NEG_INFINITY);
            }
            return Ok(());
        }
        let mut allowed: SimpleVob = self.matcher.compute_mask().map_err(|cause| first_line(&cause))?;
        if let Phase::MayThink { open, .. } = self.phase {
            allowed.allow_token(open);
        }
        // The model's table may be longer than the vocabulary.
        let words = allowed.as_slice().iter().copied().chain(std::iter::repeat(0));
        for (logits, word) in logits.chunks_mut(32).zip(words) {
            for (bit, logit) in logits.iter_mut().enumerate() {
                *logit = if word >> bit & 1 == 1 { *logit } else { f32::NEG_INFINITY };
            }
        }
        Ok(())
    }

    fn accept(&mut self, token: Token) -> Result<bool, String> {
        match self.phase {
            Phase::MayThink { open, close } if token == open => self.phase = Phase::Thinking { close },
            Phase::Thinking { close } if token == close => self.phase = Phase::Answering,
            Phase::Thinking { .. } => {}
            Phase::MayThink { .. } | Phase::Answering => {
                self.phase = Phase::Answering;
                self.matcher.consume_token(token).map_err(|cause| first_line(&cause))?;
                return Ok(self.matcher.is_stopped());
            }
        }
        Ok(false)
    }
}
