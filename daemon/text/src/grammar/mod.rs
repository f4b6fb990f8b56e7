//! Compiles what an answer must be, a JSON schema, a pattern or a tool call, with llguidance.

mod calls;
mod lark;
mod plain;
mod strings;
mod values;

use std::sync::{Arc, OnceLock};
use std::thread;

use kvlodge_backend::Token;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::json;

use self::calls::calls_rule;
use self::lark::{ANY_TEXT, Lark, literal};
use crate::calls::CallRules;
use crate::channels::{ANSWER_CHANNEL, CHANNEL, END, MESSAGE, NEXT_MESSAGE, REASONING_CHANNEL};
use crate::constraint::{Grammar, Lookahead, Phase};
use crate::reasoning::{Spacing, Stage, Thinking};
use crate::schema::{Enforcement, MAX_PROPERTIES, Schemas};
use crate::vocabulary::Vocabulary;
use crate::{Error, ResponseFormat, Tool};

/// llguidance recurses through references and properties, as deep as a schema is long. Unused pages cost nothing.
const COMPILER_STACK_BYTES: usize = 256 << 20;
/// An object's opening brace gives the parser four items for each optional property.
const MAX_ITEMS_IN_ROW: usize = 5 * MAX_PROPERTIES;
/// About what a compiled grammar holds, for each byte that its lexer reports and for each byte of its source.
const LEXER_WEIGHT: usize = 4;
const SOURCE_WEIGHT: usize = 16;

/// What an answer must be.
pub struct Demand<'a> {
    pub format: &'a ResponseFormat,
    pub calls: Option<(&'a CallRules, &'a [&'a Tool])>,
    /// It need not be a call.
    pub may_answer: bool,
    pub thinking: Option<Thinking>,
    /// The answer starts inside the header of a message that has a channel.
    pub has_header: bool,
    pub spacing: &'a Spacing,
    /// What the template writes between the prompt and a call.
    pub before_call: &'a str,
}

pub struct Grammars {
    vocabulary: Arc<Vocabulary>,
    /// Built on first use, since many deployments never constrain an answer.
    factory: OnceLock<Result<(ParserFactory, Lookahead), String>>,
}

impl Grammars {
    pub fn new(vocabulary: Arc<Vocabulary>) -> Self {
        Self { vocabulary, factory: OnceLock::new() }
    }

    /// Gives `None` where any text will do.
    pub fn compile(&self, demand: &Demand) -> Result<Option<Grammar>, Error> {
        if demand.may_answer && *demand.format == ResponseFormat::Text {
            return Ok(None);
        }
        let tools = demand.calls.map_or(&[][..], |(_, tools)| tools);
        let mut outcome = self.build(demand, tools, Enforcement::Lenient);
        if outcome.is_err() && tools.iter().any(|tool| !tool.strict) {
            outcome = self.build(demand, tools, Enforcement::WithoutPatterns);
        }
        outcome
            .map(Some)
            .map_err(|error| self.fault_of_one_tool(demand).unwrap_or_else(|| plain::reworded(error, demand.format)))
    }

    /// llguidance does not say where a fault is. Halving the tools finds it in few more compilations.
    fn fault_of_one_tool(&self, demand: &Demand) -> Option<Error> {
        let (_, mut tools) = demand.calls?;
        let only_calls = Demand { may_answer: false, ..*demand };
        let fault = |tools| self.build(&only_calls, tools, Enforcement::WithoutPatterns).err();
        while tools.len() > 1 {
            let (first, second) = tools.split_at(tools.len() / 2);
            tools = if fault(first).is_some() { first } else { second };
        }
        let Error::Schema(cause) = fault(tools)? else { return None };
        Some(Error::Schema(format!("in the tool `{}`: {cause}", tools.first()?.name)))
    }

    /// `unless_strict` is for the tools without `strict`.
    fn build(&self, demand: &Demand, tools: &[&Tool], unless_strict: Enforcement) -> Result<Grammar, Error> {
        let mut schemas = Schemas::default();
        let mut lark = Lark::new(&self.vocabulary);
        let answer = match demand.format {
            _ if !demand.may_answer => None,
            ResponseFormat::Text => None,
            ResponseFormat::JsonObject => Some(schemas.rule(json!({"type": "object"}), Enforcement::Strict)?),
            ResponseFormat::JsonSchema(schema) => Some(schemas.rule(schema.clone(), Enforcement::Strict)?),
            ResponseFormat::Regex(pattern) => Some(plain::regex(&mut lark, pattern)?),
            ResponseFormat::Choice(choices) => Some(plain::choice(&mut lark, choices)?),
        };
        let mut choices = Vec::new();
        if let Some(answer) = answer {
            let header = if demand.has_header { format!("{CHANNEL}{ANSWER_CHANNEL}{MESSAGE}") } else { String::new() };
            choices.push(format!("{} {}", lark.markup(&header), lark.rule(answer)));
        }
        if let Some((calls, _)) = demand.calls {
            let calls = calls_rule(&mut lark, &mut schemas, calls, tools, unless_strict)?;
            choices.push(format!("{} {calls}", lark.markup(demand.before_call)));
        }
        let phase = self.first_phase(demand);
        let opening = if demand.has_header {
            let header = lark.markup(&format!("{CHANNEL}{REASONING_CHANNEL}{MESSAGE}"));
            let thought = lark.until(ANY_TEXT, END);
            format!("({header} {thought} {})?", lark.markup(&NEXT_MESSAGE[END.len()..]))
        } else {
            match (phase, demand.spacing.gap.as_deref().unwrap_or("\n\n")) {
                (Phase::Answering, _) | (_, "") => String::new(),
                (_, gap) => format!("{}?", literal(gap)),
            }
        };
        self.compile_lark(lark.finish(&format!("{opening} ({})", choices.join(" | "))), phase)
    }

    /// Reasoning is free only where its tags are single tokens.
    fn first_phase(&self, demand: &Demand) -> Phase {
        let Some(Thinking { tags, stage }) = demand.thinking else { return Phase::Answering };
        match (stage, self.vocabulary.added(tags.open), self.vocabulary.added(tags.close)) {
            (Stage::Before, Some(open), Some(close)) => Phase::MayThink { lead: demand.spacing.lead, open, close },
            (Stage::Within, Some(_), Some(close)) => Phase::Thinking { close },
            _ => Phase::Answering,
        }
    }

    fn compile_lark(&self, lark: String, phase: Phase) -> Result<Grammar, Error> {
        let (factory, lookahead) = self.factory.get_or_init(|| self.factory()).as_ref().map_err(Error::invalid)?;
        let source_bytes = lark.len();
        let compile = || factory.create_parser(TopLevelGrammar::from_lark(lark));
        let parser = thread::scope(|scope| {
            let compiler = thread::Builder::new().stack_size(COMPILER_STACK_BYTES).spawn_scoped(scope, compile);
            compiler.map_err(Error::invalid)?.join().map_err(|_| Error::Schema("it cannot be compiled".into()))
        })?;
        let lexer_bytes = parser.as_ref().map_or(0, |tokens| tokens.parser.lexer_stats().num_bytes);
        let bytes = LEXER_WEIGHT * lexer_bytes + SOURCE_WEIGHT * source_bytes;
        Grammar::new(Matcher::new(parser), bytes, phase, self.vocabulary.clone(), lookahead.clone())
            .map_err(Error::Schema)
    }

    fn factory(&self) -> Result<(ParserFactory, Lookahead), String> {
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
        factory.limits_mut().max_items_in_row = MAX_ITEMS_IN_ROW;
        Ok((factory, Lookahead::start()))
    }
}
