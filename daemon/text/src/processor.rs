//! A model's tokenizer and templates, which turn a conversation and its images into a prompt.

use std::path::Path;
use std::sync::Arc;

use kvlodge_backend::{Image, ImageOpener, Media, Token};
use serde_json::Value;

use crate::calls::CallRules;
use crate::channels::NEXT_MESSAGE;
use crate::files::{Settings, TemplateFile};
use crate::grammar::{Demand, Grammars};
use crate::memo::{Memo, Work};
use crate::messages::Variables;
use crate::outline::{Labels, Outline};
use crate::parser::Rules;
use crate::reasoning::{Spacing, Stage, Tags, Thinking};
use crate::style::Style;
use crate::template::Template;
use crate::tokenizer::{Controls, Tokenizer};
use crate::utf8::Utf8;
use crate::{Answer, Conversation, Ending, Error, Part, ResponseFormat, Scope, ToolChoice};

const MAX_IMAGES: usize = 16;
const MAX_NAME_BYTES: usize = 256;

pub struct Processor {
    tokenizer: Tokenizer,
    memo: Memo,
    grammars: Grammars,
    default_template: Option<(Template, Style)>,
    tool_template: Option<(Template, Style)>,
    image_opener: Option<Box<dyn ImageOpener>>,
    longest_token: usize,
}

pub struct Prompt {
    pub tokens: Vec<Token>,
    pub media: Vec<Media>,
    pub answer: Answer,
    pub outline: Outline,
}

pub struct Decoded {
    pub text: String,
    /// Where each token starts in `text`, in characters.
    pub offsets: Vec<usize>,
}

impl Processor {
    /// `end_tokens` are those of the model's configuration. A model that takes no images has no `image_opener`.
    pub fn load(
        folder: &Path,
        end_tokens: &[Token],
        image_opener: Option<Box<dyn ImageOpener>>,
    ) -> Result<Self, Error> {
        let settings = Settings::load(folder)?;
        let mut tokenizer = Tokenizer::load(folder, &settings, end_tokens)?;
        let compile = |source: TemplateFile| {
            let template = Template::new(&source, &settings, &tokenizer)?;
            let style = Style::of(&template, &source.text, &tokenizer);
            Ok::<_, Error>((template, style))
        };
        let [default, tool] = settings.templates(image_opener.is_some())?.map(|source| source.map(compile).transpose());
        let default_template = default?;
        let tool_template = tool?;
        for &token in default_template.iter().chain(&tool_template).flat_map(|(_, style)| &style.end_tokens) {
            Arc::make_mut(&mut tokenizer.vocabulary).add_end_token(token);
        }
        Ok(Self {
            default_template,
            tool_template,
            longest_token: tokenizer.vocabulary.iter().map(|(_, bytes)| bytes.len()).fold(1, usize::max),
            grammars: Grammars::new(tokenizer.vocabulary.clone()),
            memo: Memo::default(),
            tokenizer,
            image_opener,
        })
    }

    /// The model's end tokens, the tokenizer's and the template's.
    pub fn end_tokens(&self) -> &[Token] {
        self.tokenizer.vocabulary.end_tokens()
    }

    /// Whether the same conversation may give other tokens at another time.
    pub fn reads_clock(&self) -> bool {
        self.default_template.as_ref().is_some_and(|(template, _)| template.reads_clock)
    }

    /// A control token is spelled out, and an unknown one is empty.
    pub fn token_bytes(&self, token: Token) -> &[u8] {
        self.tokenizer.vocabulary.bytes(token)
    }

    /// Tokenizes a raw prompt, in which control tokens count.
    pub fn encode(&self, text: &str, add_special_tokens: bool, scope: Scope) -> Result<Vec<Token>, Error> {
        self.check_bytes(text.len(), scope)?;
        let tokens = self.tokenizer.encode(text, Controls::All, scope, &self.memo.of(scope))?.tokens;
        let [before, after] = &self.tokenizer.frame;
        Ok(if add_special_tokens { [&before[..], &tokens, after].concat() } else { tokens })
    }

    /// Spells out control tokens.
    pub fn decode(&self, tokens: &[Token]) -> Decoded {
        let mut utf8 = Utf8::default();
        let mut text = String::new();
        let mut offsets = Vec::new();
        for &token in tokens {
            offsets.push(utf8.characters());
            text += &utf8.push(self.token_bytes(token));
        }
        Decoded { text: text + utf8.finish(), offsets }
    }

    /// How to generate and read the continuation of a raw prompt.
    pub fn completion(&self, format: &ResponseFormat) -> Result<Answer, Error> {
        let grammar = self.grammars.compile(&Demand {
            format,
            calls: None,
            may_answer: true,
            thinking: None,
            has_header: false,
            spacing: &Spacing::default(),
            before_call: "",
        })?;
        Ok(Answer::new(self.tokenizer.vocabulary.clone(), Rules::default(), grammar))
    }

    pub fn chat(&self, conversation: &Conversation, scope: Scope) -> Result<Prompt, Error> {
        self.check(conversation, scope)?;
        let for_tools = self.tool_template.as_ref().filter(|_| !conversation.tools.is_empty());
        let (template, style) = for_tools.or(self.default_template.as_ref()).ok_or_else(|| {
            Error::invalid("this model has no chat template, so it takes raw prompts only: use /v1/completions")
        })?;
        let images = self.open_images(conversation)?;
        let write = |conversation: &Conversation| self.lay_out(self.render(conversation, template, style)?, &images);
        let text = write(conversation)?;
        let memo = self.memo.of(scope);
        let encoded = self.tokenizer.encode(&text, Controls::Marked, scope, &memo)?;
        let mut outline = Outline::default();
        // The engine refuses a prompt that is longer, so its images need no decoding.
        if encoded.tokens.len() <= scope.context {
            for (image, number) in images.iter().zip(1..) {
                memo.get_or(Work::ImageCheck, &image.digest, || image.file.verify().map(|()| Vec::new()))
                    .map_err(|cause| Error::Image { number, cause })?;
            }
            let (labels, labelled) = Labels::attach(conversation);
            // A template that refuses the labels leaves only its headers to go by.
            let labelled = write(&labelled).unwrap_or_default().replace(self.tokenizer.mark(), "");
            let plain = text.replace(self.tokenizer.mark(), "");
            outline = Outline::new(conversation, &plain, &encoded, &labels.locate(&labelled, &plain), &style.headers);
        }
        let answer = self.answer(conversation, style, &text)?;
        Ok(Prompt { media: self.place(images, &encoded.tokens)?, tokens: encoded.tokens, answer, outline })
    }

    fn check_bytes(&self, bytes: usize, scope: Scope) -> Result<(), Error> {
        if bytes / self.longest_token > scope.token_limit() { Err(scope.too_long()) } else { Ok(()) }
    }

    fn check(&self, conversation: &Conversation, scope: Scope) -> Result<(), Error> {
        let Conversation { messages, tools, tool_choice, .. } = conversation;
        if messages.is_empty() {
            return Err(Error::invalid("`messages` is empty"));
        }
        if messages.len() + tools.len() > scope.token_limit() {
            return Err(scope.too_long());
        }
        let parts = messages.iter().flat_map(|message| &message.content);
        let texts = parts.map(|part| if let Part::Text(text) = part { text.len() } else { 0 });
        let calls = messages.iter().flat_map(|message| &message.tool_calls);
        let calls = calls.map(|call| call.name.len() + call.arguments.trim().len());
        let offered = tools.iter().map(|tool| {
            tool.description.as_ref().map_or(0, String::len) + tool.parameters.as_ref().map_or(0, least_bytes)
        });
        self.check_bytes(texts.chain(calls).chain(offered).sum(), scope)?;
        // Templates put a name between quotes as it is.
        let breaks_quotes = |character: char| character.is_control() || matches!(character, '"' | '\\');
        let is_unfit = |name: &str| !(1..=MAX_NAME_BYTES).contains(&name.len()) || name.contains(breaks_quotes);
        if let Some(index) = tools.iter().position(|tool| is_unfit(&tool.name)) {
            return Err(Error::invalid(format!(
                "the name of `tools[{index}]` must have 1 to {MAX_NAME_BYTES} bytes, and no quote, backslash or control \
                 character"
            )));
        }
        match tool_choice {
            ToolChoice::Required if tools.is_empty() => Err(Error::invalid("`tool_choice` needs `tools`")),
            ToolChoice::Named(name) if tools.iter().all(|tool| tool.name != *name) => {
                Err(Error::invalid(format!("`tool_choice` names `{name:.64}`, which is not one of `tools`")))
            }
            _ => Ok(()),
        }
    }

    fn render(&self, conversation: &Conversation, template: &Template, style: &Style) -> Result<String, Error> {
        let mut variables = Variables::new(conversation, style);
        let render = |variables: &Variables| {
            let opens_turn = conversation.ending == Ending::GenerationPrompt;
            let text = template.render(
                &variables.messages,
                variables.tools.as_deref(),
                opens_turn,
                &conversation.template_kwargs,
            );
            text.map_err(|error| match error {
                // Such a template may only say that roles must take turns.
                Error::Template(cause) if !style.takes_system_message && variables.messages[0]["role"] == "system" => {
                    Error::Template(format!("it takes no system message, which tools need too: {cause}"))
                }
                other => other,
            })
        };
        if conversation.ending != Ending::ContinueFinal {
            return render(&variables);
        }
        // The space after the tag shows whether the template trims messages, in which case the prompt ends trimmed too.
        let tag = format!("\u{fdd2}{}\u{fdd2}", rand::random::<u64>());
        variables.append(&format!("{tag} "));
        let text = render(&variables)?;
        let (before, after) =
            text.rsplit_once(&tag).ok_or_else(|| Error::Template("it leaves out the message to continue".into()))?;
        Ok(if after.starts_with(' ') { before } else { before.trim_end() }.to_owned())
    }

    fn open_images(&self, conversation: &Conversation) -> Result<Vec<Image>, Error> {
        let parts = conversation.messages.iter().flat_map(|message| &message.content);
        let urls: Vec<_> = parts
            .filter_map(|part| if let Part::Image { url, low_detail } = part { Some((url, *low_detail)) } else { None })
            .collect();
        if urls.len() > MAX_IMAGES {
            return Err(Error::invalid(format!(
                "the request has {} images, over the limit of {MAX_IMAGES}",
                urls.len()
            )));
        }
        let open = |((url, low_detail), number): ((&String, bool), usize)| {
            let opener = self.image_opener.as_ref().ok_or_else(|| {
                Error::invalid("this model does not take images: it has no vision tower that kvlodge implements")
            })?;
            opener.open(url, low_detail).map_err(|cause| Error::Image { number, cause })
        };
        urls.into_iter().zip(1..).map(open).collect()
    }

    /// Replaces each image token of the template with that image's tiles.
    fn lay_out(&self, text: String, images: &[Image]) -> Result<String, Error> {
        let Some(opener) = &self.image_opener else { return Ok(text) };
        if images.is_empty() {
            return Ok(text);
        }
        let between: Vec<_> = text.split(&self.tokenizer.marked(opener.placeholder())).collect();
        if between.len() != images.len() + 1 {
            return Err(Error::Template(format!(
                "it has a place for {} of {} images",
                between.len() - 1,
                images.len()
            )));
        }
        let mut laid_out = between[0].to_owned();
        for (image, after) in images.iter().zip(&between[1..]) {
            laid_out += &self.tokenizer.marked(&image.layout);
            laid_out += after;
        }
        Ok(laid_out)
    }

    fn place(&self, images: Vec<Image>, tokens: &[Token]) -> Result<Vec<Media>, Error> {
        let Some(opener) = &self.image_opener else { return Ok(Vec::new()) };
        let len = opener.rows_per_tile();
        let image_token = opener.image_token();
        let mut starts = (0..tokens.len()).filter(|&at| tokens[at] == image_token).step_by(len);
        let mut media = Vec::new();
        for tile in images.into_iter().flat_map(|image| image.tiles) {
            let start = starts.next().ok_or_else(|| Error::invalid("the model's tokenizer has no token for images"))?;
            media.push(Media { start, len, identity: tile.identity, embedder: tile.embedder });
        }
        Ok(media)
    }

    fn answer(&self, conversation: &Conversation, style: &Style, prompt: &str) -> Result<Answer, Error> {
        let vocabulary = &self.tokenizer.vocabulary;
        let Conversation { tools, tool_choice, response_format, .. } = conversation;
        let offered: Vec<_> = match tool_choice {
            ToolChoice::None => Vec::new(),
            ToolChoice::Named(name) => tools.iter().filter(|tool| tool.name == *name).take(1).collect(),
            ToolChoice::Auto | ToolChoice::Required => tools.iter().collect(),
        };
        let may_answer = matches!(tool_choice, ToolChoice::Auto | ToolChoice::None);
        // A model that was not trained on tools would repeat a forced call until it ran out of tokens.
        let single = conversation.single_tool_call
            || matches!(tool_choice, ToolChoice::Named(_))
            || (!may_answer && style.calls.is_none());
        let syntax = style.call_syntax();
        // Under a grammar, an opener anywhere else is inside a JSON string.
        let only_at_start = *response_format != ResponseFormat::Text;
        let calls = (!offered.is_empty()).then(|| CallRules::new(syntax, &offered, single, only_at_start, !may_answer));

        let continues = conversation.ending == Ending::ContinueFinal;
        let stage = style.tags.stage(prompt, continues);
        let channels = style.has_channels().then_some(if continues { Stage::After } else { Stage::Before });
        let mut thinking = channels.is_none().then_some(Thinking { tags: style.tags, stage });
        let grammar = self.grammars.compile(&Demand {
            format: response_format,
            calls: calls.as_ref().map(|rules| (rules, &offered[..])),
            may_answer,
            thinking,
            has_header: channels == Some(Stage::Before),
            spacing: &style.spacing,
            before_call: if channels == Some(Stage::After) { NEXT_MESSAGE } else { style.gap_after(prompt) },
        })?;
        if let Some(grammar) = &grammar {
            // Only the reasoning at the start is free of the grammar, and only its closing tag ends that.
            let tags = Tags { interleaves: false, ..style.tags };
            thinking = thinking.filter(|_| grammar.allows_thinking()).map(|_| Thinking { tags, stage });
        }
        let drop_space = style.space_before_answer && !continues;
        let rules = Rules { drop_space, thinking, channels, spacing: style.spacing.clone(), calls };
        Ok(Answer::new(vocabulary.clone(), rules, grammar))
    }
}

/// No more than its JSON text has, however that is spaced.
fn least_bytes(json: &Value) -> usize {
    1 + match json {
        Value::String(text) => text.len(),
        Value::Array(items) => items.iter().map(least_bytes).sum(),
        Value::Object(entries) => entries.iter().map(|(key, value)| key.len() + least_bytes(value)).sum(),
        _ => 0,
    }
}
