//! kvlodge's tokenizing, chat templates, tool calls and grammars.
