//! Compiles what an answer must be, a JSON schema or a tool call, with llguidance.

use std::fmt::Write;
use std::sync::{Arc, OnceLock};
use std::thread;

use kvlodge_backend::Token;
use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::{ApproximateTokEnv, TokEnv, TokRxInfo, TokTrie};
use llguidance::{Matcher, ParserFactory};
use serde_json::json;

use crate::constraint::{Grammar, Lookahead, Phase};
use crate::parser::{CallRules, Thinking};
use crate::schema::{Enforcement, MAX_PROPERTIES, Schemas};
use crate::style::{ARGS, CALL_ID, CallFormat, TAG_CLOSE};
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
        outcome.map(Some).map_err(|error| self.fault_of_one_tool(demand).unwrap_or(error))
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
        let answer = match demand.format {
            _ if !demand.may_answer => None,
            ResponseFormat::Text => None,
            ResponseFormat::JsonObject => Some(schemas.rule(json!({"type": "object"}), Enforcement::Strict)?),
            ResponseFormat::JsonSchema(schema) => Some(schemas.rule(schema.clone(), Enforcement::Strict)?),
        };
        let tags = demand.thinking.and_then(|thinking| {
            let open = self.vocabulary.added(thinking.open)?;
            let close = self.vocabulary.added(thinking.close)?;
            Some(if thinking.begun { Phase::Thinking { close } } else { Phase::MayThink { open, close } })
        });

        let mut rules = String::new();
        let mut choices = Vec::new();
        if let Some(answer) = answer {
            _ = writeln!(rules, "answer: {answer}");
            choices.push("answer");
        }
        if let Some((calls, _)) = demand.calls {
            rules += &self.call_rules(calls, tools, unless_strict, &mut schemas)?;
            choices.push("calls");
        }
        let gap = if tags.is_some() { r#""\n\n"? "# } else { "" };
        let lark = format!("start: {gap}({})\n{rules}", choices.join(" | "));
        self.compile_lark(lark, tags.unwrap_or(Phase::Answering))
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

    /// Calls are spelled as the templates spell them, so that they stay cached when they are sent back.
    fn call_rules(
        &self,
        calls: &CallRules,
        tools: &[&Tool],
        unless_strict: Enforcement,
        schemas: &mut Schemas,
    ) -> Result<String, Error> {
        let opener = self.literal(calls.format.opener());
        let mut rules = String::new();
        let mut each = Vec::new();
        for (index, tool) in tools.iter().enumerate() {
            let enforcement = if tool.strict { Enforcement::Strict } else { unless_strict };
            _ = writeln!(rules, "arguments_{index}: {}", schemas.arguments_rule(tool, enforcement)?);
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
