//! The grammar of `SelectorParser.jj`, by recursive descent.

use std::cmp::Ordering::{self, Equal, Greater, Less};
use std::collections::BTreeMap;

use super::lexer::{Token, tokens};
use super::{Condition, Operand, Selector, SqlError, TextTest};

/// Bounds the stack.
pub const MAX_NESTING: usize = 32;
/// Bounds the time that one message takes. A list after `IN` counts once.
pub const MAX_CONDITIONS: usize = 256;

const KEYWORDS: [&str; 12] = [
    "AND",
    "OR",
    "NOT",
    "IS",
    "IN",
    "BETWEEN",
    "CONTAINS",
    "STARTSWITH",
    "ENDSWITH",
    "NULL",
    "TRUE",
    "FALSE",
];
const ORDERINGS: [(&str, &[Ordering]); 4] =
    [("<", &[Less]), ("<=", &[Less, Equal]), (">", &[Greater]), (">=", &[Greater, Equal])];
const TEXT_TESTS: [(&str, TextTest); 3] = [
    ("CONTAINS", TextTest::Contains),
    ("STARTSWITH", TextTest::StartsWith),
    ("ENDSWITH", TextTest::EndsWith),
];

type Parsed<T> = Result<T, SqlError>;

struct Parser<'a> {
    tokens: Vec<(usize, Token<'a>)>,
    next: usize,
    names: BTreeMap<Box<[u8]>, usize>,
    conditions: usize,
}

pub fn parse(source: &str) -> Parsed<Selector> {
    let mut parser = Parser { tokens: tokens(source)?, next: 0, names: BTreeMap::new(), conditions: 0 };
    let root = parser.any_of(0)?;
    // Java ignores whatever follows, so there `a LIKE 'x%'` silently matches nothing.
    if *parser.peek() != Token::End {
        return Err(parser.expected("AND, OR or the end"));
    }
    Ok(Selector { root, names: parser.names })
}

fn negated_if(negate: bool, condition: Condition) -> Condition {
    if negate { Condition::Not(Box::new(condition)) } else { condition }
}

impl<'a> Parser<'a> {
    fn peek(&self) -> &Token<'a> {
        &self.tokens[self.next].1
    }

    fn expected(&self, what: &'static str) -> SqlError {
        SqlError::Expected { what, at: self.tokens[self.next].0 }
    }

    /// Takes a keyword, in any case, or a symbol.
    fn eat(&mut self, wanted: &str) -> bool {
        let found = matches!(self.peek(), Token::Word(text) | Token::Symbol(text) if text.eq_ignore_ascii_case(wanted));
        self.next += usize::from(found);
        found
    }

    fn require(&mut self, wanted: &'static str) -> Parsed<()> {
        if self.eat(wanted) { Ok(()) } else { Err(self.expected(wanted)) }
    }

    fn list<T>(&mut self, separator: &str, mut item: impl FnMut(&mut Self) -> Parsed<T>) -> Parsed<Vec<T>> {
        let mut items = vec![item(self)?];
        while self.eat(separator) {
            items.push(item(self)?);
        }
        Ok(items)
    }

    fn any_of(&mut self, depth: usize) -> Parsed<Condition> {
        let all_of =
            |parser: &mut Self| parser.list("AND", |parser| parser.factor(depth)).map(Condition::All);
        self.list("OR", all_of).map(Condition::Any)
    }

    fn factor(&mut self, depth: usize) -> Parsed<Condition> {
        if depth > MAX_NESTING {
            Err(SqlError::TooDeep)
        } else if self.eat("NOT") {
            Ok(negated_if(true, self.factor(depth + 1)?))
        } else if self.eat("(") {
            let inner = self.any_of(depth + 1)?;
            self.require(")").map(|()| inner)
        } else if self.conditions == MAX_CONDITIONS {
            Err(SqlError::TooLong)
        } else {
            self.conditions += 1;
            self.comparison()
        }
    }

    fn comparison(&mut self) -> Parsed<Condition> {
        let start = self.next;
        let left = self.operand()?;
        let numeric_left = |parser: &mut Self| {
            let resume = std::mem::replace(&mut parser.next, start);
            parser.numeric_operand().inspect(|_| parser.next = resume)
        };
        if let Some(symbol) = ["=", "<>"].into_iter().find(|symbol| self.eat(symbol)) {
            return Ok(negated_if(symbol == "<>", Condition::Equal(left, self.operand()?)));
        }
        if let Some((_, accepted)) = ORDERINGS.into_iter().find(|(symbol, _)| self.eat(symbol)) {
            return Ok(Condition::Ordered(numeric_left(self)?, accepted, self.numeric_operand()?));
        }
        if self.eat("IS") {
            let negate = self.eat("NOT");
            return self.require("NULL").map(|()| negated_if(negate, Condition::IsNull(left)));
        }
        let negate = self.eat("NOT");
        if self.eat("BETWEEN") {
            let (left, low) = (numeric_left(self)?, self.numeric_operand()?);
            self.require("AND")?;
            let (reversed, high) =
                (self.expected("an upper bound that is not below the lower"), self.numeric_operand()?);
            if low.constant().zip(high.constant()).is_some_and(|(low, high)| low > high) {
                return Err(reversed);
            }
            let bounds = vec![
                Condition::Ordered(left.clone(), &[Greater, Equal], low),
                Condition::Ordered(left, &[Less, Equal], high),
            ];
            return Ok(negated_if(negate, Condition::All(bounds)));
        }
        if self.eat("IN") {
            self.require("(")?;
            let texts = self.list(",", Self::text)?.into_iter().collect();
            return self.require(")").map(|()| negated_if(negate, Condition::In(left, texts)));
        }
        if let Some((_, test)) = TEXT_TESTS.into_iter().find(|(keyword, _)| self.eat(keyword)) {
            return Ok(Condition::Text { operand: left, test, pattern: self.text()?, negate });
        }
        match left {
            Operand::Boolean(value) if !negate => Ok(Condition::Constant(value)),
            _ => Err(self.expected("a comparison, IS, BETWEEN, IN, CONTAINS, STARTSWITH or ENDSWITH")),
        }
    }

    fn text(&mut self) -> Parsed<String> {
        let Token::Text(text) = self.peek().clone() else { return Err(self.expected("a string in quotes")) };
        self.next += 1;
        Ok(text)
    }

    fn numeric_operand(&mut self) -> Parsed<Operand> {
        let not_numeric = self.expected("a number or a property");
        match self.operand()? {
            Operand::Text(_) | Operand::Boolean(_) => Err(not_numeric),
            numeric => Ok(numeric),
        }
    }

    fn operand(&mut self) -> Parsed<Operand> {
        let sign = ["-", "+"].into_iter().find(|sign| self.eat(sign));
        let is_negative = sign == Some("-");
        let operand = match self.peek().clone() {
            Token::Integer(value) => Operand::Integer(if is_negative { -value } else { value }),
            Token::Float(value) => Operand::Float(if is_negative { -value } else { value }),
            _ if sign.is_some() => return Err(self.expected("a number")),
            Token::Text(text) => Operand::Text(text),
            Token::Word(word) if word.eq_ignore_ascii_case("TRUE") => Operand::Boolean(true),
            Token::Word(word) if word.eq_ignore_ascii_case("FALSE") => Operand::Boolean(false),
            Token::Word(word) if !KEYWORDS.iter().any(|keyword| word.eq_ignore_ascii_case(keyword)) => {
                let count = self.names.len();
                Operand::Property(*self.names.entry(word.as_bytes().into()).or_insert(count))
            }
            _ => return Err(self.expected("a property or a value")),
        };
        self.next += 1;
        Ok(operand)
    }
}
