//! Text to tokens, with the caller deciding which spellings of control tokens count.
//!
//! The library only ever sees the plain text between control tokens, cut at spaces into pieces that are remembered.
//! The result is what it would give for the whole.

use std::path::Path;
use std::sync::Arc;

use aho_corasick::{AhoCorasick, MatchKind};
use kvlodge_backend::Token;
use tokenizers::{AddedToken, ModelWrapper};

use crate::files::{Settings, TOKENIZER, read_text};
use crate::memo::{OwnMemo, Work};
use crate::vocabulary::Vocabulary;
use crate::{Error, Scope};

/// A piece ends at the first place to cut after this many bytes.
const PIECE_BYTES: usize = 256;
/// Longer text with no place to cut is counted in slices first, in case it is far too long.
const SLICE_BYTES: usize = 16 << 10;

pub struct Tokenizer {
    /// Reads control tokens as ordinary characters.
    plain: tokenizers::Tokenizer,
    pub vocabulary: Arc<Vocabulary>,
    controls: Vec<(Token, AddedToken)>,
    finder: AhoCorasick,
    /// A secret that a template writes before each control token of its own. A user's text cannot hold it.
    mark: String,
    /// How many bytes to drop where text is cut before a space, if it may be cut: some tokenizers add the space again.
    cut: Option<usize>,
    /// What `add_special_tokens` puts before and after a text.
    pub frame: [Vec<Token>; 2],
}

/// Which spellings of a control token count as one.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Controls {
    All,
    Marked,
}

/// A text's tokens, and where they stand in it.
#[derive(Default)]
pub struct Encoded {
    pub tokens: Vec<Token>,
    /// Where each token ends, in bytes of the text without its marks.
    ends: Vec<usize>,
    bytes: usize,
}

impl Encoded {
    /// The token that holds this byte, or the number of tokens after the last.
    pub fn token_at(&self, byte: usize) -> usize {
        self.ends.partition_point(|end| *end <= byte)
    }

    /// Adds the tokens of the next `bytes`. They are placed from the end, since a tokenizer may add a space in front.
    fn push(&mut self, tokens: &[Token], bytes: usize, vocabulary: &Vocabulary) {
        let mut following: usize = tokens.iter().map(|token| vocabulary.bytes(*token).len()).sum();
        for token in tokens {
            following -= vocabulary.bytes(*token).len();
            self.ends.push(self.bytes + bytes.saturating_sub(following));
        }
        self.tokens.extend_from_slice(tokens);
        self.bytes += bytes;
    }
}

impl Tokenizer {
    pub fn load(folder: &Path, settings: &Settings, end_tokens: &[Token]) -> Result<Self, Error> {
        let path = folder.join(TOKENIZER);
        let file = read_text(&path)?.ok_or_else(|| Error::file(&path, "the file is missing"))?;
        Self::new(&file, settings, end_tokens).map_err(|cause| Error::file(&path, cause))
    }

    fn new(file: &str, settings: &Settings, end_tokens: &[Token]) -> tokenizers::Result<Self> {
        let mut plain = tokenizers::Tokenizer::from_bytes(file)?;
        plain.with_truncation(None)?.with_padding(None);
        // The library's cache of words is shared by all tenants, and its hits would show in their timing.
        if let ModelWrapper::BPE(model) = plain.get_model() {
            let mut model = model.clone();
            model.resize_cache(0);
            plain.with_model(model);
        }
        plain.add_tokens(settings.added_tokens())?;
        let added = plain.get_added_tokens_decoder();
        let special = settings.special_tokens().filter(|text| plain.token_to_id(text).is_some()).map(|text| {
            let known = plain.token_to_id(text).and_then(|id| added.get(&id).cloned());
            known.unwrap_or_else(|| AddedToken::from(text, true)).special(true)
        });
        let special: Vec<_> = special.collect();
        plain.add_tokens(special)?;

        let mut end_tokens = end_tokens.to_vec();
        let eos = settings.named_tokens().find(|(name, _)| *name == "eos_token");
        end_tokens.extend(eos.and_then(|(_, text)| plain.token_to_id(text)).filter(|id| !end_tokens.contains(id)));
        let vocabulary = Arc::new(Vocabulary::new(file, &plain, end_tokens)?);

        let controls: Vec<_> =
            plain.get_added_tokens_decoder().into_iter().filter(|(_, token)| token.special).collect();
        let finder = AhoCorasick::builder()
            .match_kind(MatchKind::LeftmostLongest)
            .build(controls.iter().map(|(_, token)| &token.content))?;
        let mark = format!("\u{fdd0}{}\u{fdd1}", rand::random::<u128>());
        plain.add_tokens([AddedToken::from(&mark, false).normalized(false)])?;
        plain.set_encode_special_tokens(true);

        let framed = plain.encode_fast(mark.as_str(), true)?;
        let mut sides = framed.get_ids().split(|&id| Some(id) == plain.token_to_id(&mark));
        let before = sides.next().unwrap_or_default().to_vec();
        let after = sides.next().unwrap_or_default().to_vec();
        let frame = [before, after];
        let mut tokenizer = Self { plain, vocabulary, controls, finder, mark, cut: None, frame };
        tokenizer.cut = tokenizer.find_cut()?;
        Ok(tokenizer)
    }

    /// Text may be cut between a letter and the space after it if no token spans such a place.
    fn find_cut(&self) -> Result<Option<usize>, Error> {
        let spans = |bytes: &[u8]| bytes.windows(2).any(|pair| pair[0].is_ascii_alphabetic() && pair[1] == b' ');
        if self.vocabulary.iter().any(|(_, bytes)| spans(bytes)) {
            return Ok(None);
        }
        let whole = self.piece("one two", true)?;
        let head = self.piece("one", true)?;
        for dropped in 0..2 {
            if whole == [&head[..], &self.piece(&" two"[dropped..], false)?].concat() {
                return Ok(Some(dropped));
            }
        }
        Ok(None)
    }

    pub fn mark(&self) -> &str {
        &self.mark
    }

    /// Marks every control token in text that comes from the model's own files.
    pub fn marked(&self, text: &str) -> String {
        let mut marked = String::new();
        self.finder.replace_all_with(text, &mut marked, |_, token, marked| {
            marked.extend([&self.mark, token]);
            true
        });
        marked
    }

    pub fn encode(&self, text: &str, controls: Controls, scope: Scope, memo: &OwnMemo) -> Result<Encoded, Error> {
        let mut encoded = Encoded::default();
        let mut from = 0;
        for found in self.finder.find_iter(text) {
            let mut before = &text[from.min(found.start())..found.start()];
            if controls == Controls::Marked {
                let Some(unmarked) = before.strip_suffix(&self.mark) else { continue };
                before = unmarked;
            }
            let (id, token) = &self.controls[found.pattern().as_usize()];
            let kept = if token.lstrip { before.trim_end() } else { before };
            self.push_plain(kept, &mut encoded, scope, memo)?;
            let after = &text[found.end()..];
            from = text.len() - if token.rstrip { after.trim_start() } else { after }.len();
            let stripped = before.len() - kept.len();
            encoded.push(&[*id], stripped + from - found.start(), &self.vocabulary);
        }
        self.push_plain(&text[from..], &mut encoded, scope, memo)?;
        Ok(encoded)
    }

    fn push_plain(&self, text: &str, encoded: &mut Encoded, scope: Scope, memo: &OwnMemo) -> Result<(), Error> {
        // A template may have marked what turned out to be no control token.
        let unmarked = text.contains(&self.mark).then(|| text.replace(&self.mark, ""));
        let mut rest = unmarked.as_deref().unwrap_or(text);
        loop {
            let room = scope.token_limit().checked_sub(encoded.tokens.len()).ok_or_else(|| scope.too_long())?;
            if rest.is_empty() {
                return Ok(());
            }
            let (piece, after) = self.split_piece(rest);
            let dropped = rest.len() - piece.len() - after.len();
            rest = after;
            let first = encoded.tokens.is_empty();
            let work = if first { Work::FirstText } else { Work::LaterText };
            let tokenize = || {
                if self.far_exceeds(piece, room)? { Err(scope.too_long()) } else { self.piece(piece, first) }
            };
            encoded.push(&memo.get_or(work, piece.as_bytes(), tokenize)?, piece.len(), &self.vocabulary);
            encoded.bytes += dropped;
        }
    }

    fn split_piece<'t>(&self, text: &'t str) -> (&'t str, &'t str) {
        let is_cut = |at: &[u8]| at[1] == b' ' && at[0].is_ascii_alphabetic() && at[2].is_ascii_alphabetic();
        let cut = self.cut.and_then(|dropped| {
            let space = PIECE_BYTES + 1 + text.as_bytes().get(PIECE_BYTES..)?.windows(3).position(is_cut)?;
            Some((&text[..space], &text[space + dropped..]))
        });
        cut.unwrap_or((text, ""))
    }

    fn far_exceeds(&self, mut text: &str, room: usize) -> Result<bool, Error> {
        // Slicing adds at most a few tokens where it cuts through a word.
        const SLICING_ERROR: usize = 16;
        let mut count = 0;
        while text.len() > SLICE_BYTES && count <= room {
            let (slice, after) = text.split_at(text.floor_char_boundary(SLICE_BYTES));
            text = after;
            count += self.piece(slice, false)?.len().saturating_sub(SLICING_ERROR);
        }
        Ok(count > room)
    }

    /// Some tokenizers put a space before the first text of a prompt only, so later text is led in by the mark.
    fn piece(&self, text: &str, first: bool) -> Result<Vec<Token>, Error> {
        let lead = if first { "" } else { &self.mark };
        let encoding = self.plain.encode_fast([lead, text].concat(), false).map_err(Error::invalid)?;
        let mut tokens = Vec::with_capacity(encoding.len());
        for &token in &encoding.get_ids()[usize::from(!first)..] {
            if self.vocabulary.is_control(token) {
                tokens.extend(self.spell(token));
            } else {
                tokens.push(token);
            }
        }
        Ok(tokens)
    }

    /// Ordinary characters can merge into a control token where the learned vocabulary has it too.
    fn spell(&self, token: Token) -> impl Iterator<Item = Token> {
        self.vocabulary.bytes(token).iter().filter_map(|&byte| {
            let character = self.plain.token_to_id(char::from(byte).encode_utf8(&mut [0; 4]));
            character.filter(|_| byte.is_ascii_graphic()).or_else(|| self.plain.token_to_id(&format!("<0x{byte:02X}>")))
        })
    }
}
