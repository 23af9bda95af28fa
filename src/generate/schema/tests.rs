//! Schemas against llguidance itself, over a vocabulary of single bytes.

use llguidance::api::TopLevelGrammar;
use llguidance::toktrie::ApproximateTokEnv;
use llguidance::{Matcher, ParserFactory};
use serde_json::{Map, Value, json};

use super::{Schema, SchemaAllowance, on_grammar_stack};
use crate::Result;

fn compile(schema: &Schema) -> Result<Matcher> {
    on_grammar_stack(|| {
        let mut factory = ParserFactory::new_simple(&ApproximateTokEnv::single_byte_env()).unwrap();
        factory.quiet().limits_mut().verbose_errors = false;
        let grammar = TopLevelGrammar::from_json_schema(schema.for_grammar());
        Ok(Matcher::new(Ok(factory.create_parser(grammar).map_err(super::refusal)?)))
    })
}

fn grammar_allows(matcher: &Matcher, answer: &str) -> bool {
    let mut matcher = matcher.deep_clone();
    answer.bytes().all(|byte| matcher.consume_token(byte.into()).is_ok()) && matcher.is_accepting().unwrap()
}

/// Both the grammar and the check take each of `good`, and refuse each of `bad`.
#[track_caller]
fn assert_enforced(schema: Value, good: &[&str], bad: &[&str]) {
    let read = Schema::new(schema.clone()).unwrap();
    let matcher = compile(&read).unwrap();
    for (answers, expected) in [(good, true), (bad, false)] {
        for answer in answers {
            assert_eq!(grammar_allows(&matcher, answer), expected, "the grammar, {answer} for {schema} as {read:?}");
            assert_eq!(read.check(answer).is_ok(), expected, "the check, {answer} for {schema}");
        }
    }
}

fn refusal(schema: Value) -> String {
    Schema::new(schema).unwrap_err().to_string()
}

fn properties(count: usize, schema: impl Fn(usize) -> Value) -> Map<String, Value> {
    (0..count).map(|index| (format!("p{index}"), schema(index))).collect()
}

/// `count` definitions, each made by `link` from a reference to the next.
fn chain(count: usize, link: impl Fn(Value) -> Value) -> Value {
    let mut definitions = properties(count, |index| link(json!({ "$ref": format!("#/$defs/p{}", index + 1) })));
    definitions.insert(format!("p{count}"), json!({ "type": "object" }));
    json!({ "$defs": definitions, "$ref": "#/$defs/p0" })
}

#[test]
fn what_zod_writes_is_enforced() {
    let record =
        |names| json!({ "type": "object", "propertyNames": names, "additionalProperties": { "type": "boolean" } });
    assert_enforced(record(json!({ "type": "string" })), &["{}", r#"{"a":true}"#], &[r#"{"a":1}"#]);
    assert_enforced(record(json!({ "enum": ["a", "b"] })), &[r#"{"b":true}"#], &[r#"{"c":true}"#, r#"{"a":1}"#]);
    assert_enforced(record(json!({ "pattern": "^x\\d$" })), &[r#"{"x1":true}"#], &[r#"{"x":true}"#]);
    assert_enforced(record(json!({ "maxLength": 2 })), &[r#"{"ab":true}"#], &[r#"{"abc":true}"#]);
    assert_enforced(json!({ "anyOf": [{ "not": {} }, { "type": "boolean" }] }), &["true"], &["null"]);
    let safe = json!({ "type": "integer", "minimum": -9007199254740991_i64, "maximum": 9007199254740991_i64 });
    assert_enforced(safe, &["-9007199254740991", "0"], &["9007199254740992", "0.5"]);
    assert_enforced(json!({ "type": "number", "minimum": f64::MIN, "maximum": f64::MAX }), &["-6.02e23"], &["true"]);
    let address = r"^(?!\.)(?!.*\.\.)[\w'+.-]*[\w+-]@([A-Za-z0-9][A-Za-z0-9\-]*\.)+[A-Za-z]{2,}$";
    let email = json!({ "type": "string", "format": "email", "pattern": address });
    assert_enforced(email, &[r#""a.b@c.de""#], &[r#"".a@c.de""#, r#""a..b@c.de""#, r#""a@c""#]);
    let tuple = json!({ "type": "array", "items": [{ "const": 1 }, { "type": "null" }], "additionalItems": false });
    assert_enforced(tuple, &["[1,null]"], &["[null]", "[1,null,1]"]);
    let part = |name: &str| json!({ "type": "object", "properties": { name: { "type": "null" } }, "required": [name] });
    let both = json!({ "allOf": [part("a"), part("b")] });
    assert_enforced(both, &[r#"{"a":null,"b":null}"#], &[r#"{"a":null}"#, r#"{"a":null,"b":1}"#]);
}

#[test]
fn what_pydantic_writes_is_enforced() {
    for format in ["path", "binary", "password", "directory-path", "name-email"] {
        assert_enforced(json!({ "type": "string", "format": format }), &[r#""a/b""#], &["1"]);
    }
    let dates = [r#""2024-02-29""#, r#""2000-02-29""#, r#""0001-12-31""#];
    let not_dates = [r#""2023-02-29""#, r#""1900-02-29""#, r#""0000-01-01""#, r#""2024-04-31""#];
    assert_enforced(json!({ "type": "string", "format": "date" }), &dates, &not_dates);
    let uuid = |version| format!(r#""123e4567-e89b-{version}2d3-a456-426614174000""#);
    assert_enforced(json!({ "type": "string", "format": "uuid4" }), &[&uuid(4)], &[&uuid(1)]);
    let decimal = json!({ "type": "string", "pattern": r"^(?!^[-+.]*$)[+-]?0*\d*\.?\d*$" });
    assert_enforced(decimal, &[r#""-1.5""#, r#"".5""#], &[r#""""#, r#""-.""#, r#""1e""#]);

    let pet = |kind| json!({ "type": "object", "properties": { "kind": { "const": kind } }, "required": ["kind"] });
    let union = json!({
        "$defs": { "Cat": pet("cat"), "Box[a/b]": pet("dog") },
        "oneOf": [{ "$ref": "#/$defs/Cat" }, { "$ref": "#/$defs/Box%5Ba~1b%5D" }],
        "discriminator": { "propertyName": "kind" },
    });
    assert_enforced(union, &[r#"{"kind":"cat"}"#, r#"{"kind":"dog"}"#], &[r#"{"kind":"cow"}"#]);
    let next = json!({ "anyOf": [{ "$ref": "#", "type": "object", "deprecated": true }, { "type": "null" }] });
    let list = json!({ "type": "object", "properties": { "next": next }, "required": ["next"] });
    assert_enforced(list, &[r#"{"next":{"next":{"next":null}}}"#], &[r#"{"next":{"next":{}}}"#]);
}

#[test]
fn a_pattern_or_a_range_that_is_used_often_is_held_each_time() {
    for (item, good, bad) in [
        (json!({ "type": "string", "pattern": "^a$" }), r#""a""#, r#""b""#),
        (json!({ "type": "integer", "maximum": 5 }), "5", "6"),
    ] {
        let list = |last| format!("[{}{last}]", format!("{good},").repeat(9));
        assert_enforced(json!({ "type": "array", "prefixItems": vec![item; 10] }), &[&list(good)], &[&list(bad)]);
    }
}

#[test]
fn patterns_are_read_as_javascript_reads_them() {
    for (pattern, good, bad) in [
        (r"^[\w-.]+$", "a-.", "é"),
        (r"^[^]$", "x", "xy"),
        (r"^[[&&~~]+$", "[&~", "a"),
        (r"^[+--]$", ",", "."),
        (r"^[\u0041-\u005A]\/\<$", "Q/<", "q/<"),
        (r"^a{,2}b{2}$", "a{,2}bb", "aabb"),
        (r"^\p{Lu}\d$", "É1", "É١"),
        (r"^(?=.*[A-Z])(?=.*\d).{3,}$", "aB1", "ab1"),
        (r"^\p{L}{2,255}$", "Éa", "É"),
        ("(?i)^[a-c]+$", "aB", "d"),
        ("b", "abc", "ac"),
    ] {
        let [good, bad] = [good, bad].map(|text| json!(text).to_string());
        assert_enforced(json!({ "type": "string", "pattern": pattern }), &[&good], &[&bad]);
    }
}

/// The reference counts in hundredths, with integers.
#[test]
fn numbers_are_held_to_their_bounds() {
    const LIMITS: [i64; 9] = [-150, -100, -25, 0, 5, 50, 100, 125, 1000];
    let candidates: Vec<i64> =
        LIMITS.iter().flat_map(|limit| [-10, -5, -1, 0, 1, 5].map(|step| limit + step)).collect();
    let real = |hundredths: i64| hundredths as f64 / 100.0;
    for (index, &low) in LIMITS.iter().enumerate() {
        for (&high, exclusive) in LIMITS[index + 1..].iter().flat_map(|high| (0..4).map(move |ends| (high, ends))) {
            let (open_low, open_high) = (exclusive & 1, exclusive >> 1);
            let mut schema = json!({ "type": "number" });
            schema[["minimum", "exclusiveMinimum"][open_low as usize]] = real(low).into();
            schema[["maximum", "exclusiveMaximum"][open_high as usize]] = real(high).into();
            let read = Schema::new(schema.clone()).unwrap();
            let matcher = compile(&read).unwrap();
            for &candidate in &candidates {
                let (text, within) =
                    (real(candidate).to_string(), (low + open_low..=high - open_high).contains(&candidate));
                assert_eq!(grammar_allows(&matcher, &text), within, "{text} for {schema} as {read:?}");
                assert_eq!(read.check(&text).is_ok(), within, "{text} for {schema}");
                for padded in [format!("{:.2}", real(candidate)), format!("{:.5}", real(candidate))] {
                    assert!(within || !grammar_allows(&matcher, &padded), "{padded} for {schema}");
                }
            }
            let has_zero = low + open_low <= 0 && 0 <= high - open_high;
            assert!(has_zero || !["-0", "-0.0"].iter().any(|zero| grammar_allows(&matcher, zero)), "{schema}");
        }
    }
    let unit = json!({ "type": "number", "exclusiveMinimum": 1, "exclusiveMaximum": 2 });
    assert_enforced(unit, &["1.9", "1.99"], &["1.00000000000000000001", "1.99999999999999999999"]);
    let draft_4 = json!({ "type": "integer", "minimum": 1, "exclusiveMinimum": true, "maximum": 2.5 });
    assert_enforced(draft_4, &["2"], &["1", "3"]);
    let wide = json!({ "type": "integer", "minimum": i64::MIN, "maximum": u64::MAX });
    assert_enforced(wide, &["-5", "5000000000000000000"], &["99999999999999999999"]);
    assert_enforced(json!({ "type": "integer", "minimum": 2e18 }), &["3000000000000000000"], &["3"]);
    let sixes = json!({ "type": "integer", "allOf": [{ "multipleOf": 2 }, { "multipleOf": 3 }] });
    assert_enforced(sixes, &["-12", "0"], &["4", "9"]);
    assert_enforced(json!({ "type": "number", "multipleOf": 0.1 }), &["0.3", "7"], &["0.35"]);
}

#[test]
fn what_a_grammar_cannot_hold_is_checked() {
    let two = json!({ "a": {}, "b": {}, "c": {} });
    for (schema, good, bad, expected) in [
        (json!({ "uniqueItems": true }), "[1,true]", r#"[{"a":1,"b":2},{"b":2,"a":1.0}]"#, "uniqueItems"),
        (json!({ "items": { "properties": { "a": { "uniqueItems": true } } } }), "[]", r#"[{"a":[1,1]}]"#, "at /0/a"),
        (json!({ "contains": { "const": 1 }, "maxContains": 1 }), "[2,1]", "[1,1]", "contains"),
        (json!({ "oneOf": [{ "type": "integer" }, { "type": "number" }] }), "1.5", "1", "oneOf"),
        (json!({ "not": { "const": "a" } }), r#""b""#, r#""a""#, "not"),
        (json!({ "if": { "minimum": 5 }, "then": { "const": 7 }, "else": { "const": 1 } }), "7", "6", "const"),
        (json!({ "dependentRequired": { "a": ["b"] } }), r#"{"b":1}"#, r#"{"a":1}"#, "required"),
        (json!({ "properties": two, "minProperties": 2 }), r#"{"a":1,"c":1}"#, r#"{"a":1}"#, "minProperties"),
        (json!({ "pattern": r"^(a|b)\1$" }), r#""bb""#, r#""ab""#, "pattern"),
        (json!({ "multipleOf": 0.07 }), "0.21", "0.2", "multipleOf"),
    ] {
        let read = Schema::new(schema.clone()).unwrap();
        assert!(grammar_allows(&compile(&read).unwrap(), good), "{schema}");
        read.check(good).unwrap();
        let message = read.check(bad).unwrap_err().to_string();
        assert!(message.contains(expected), "{schema}: {message}");
    }
    let any_list = Schema::new(json!({ "type": "array" })).unwrap();
    any_list.check("[1e999]").unwrap();
    assert!(any_list.check("[1,").unwrap_err().to_string().contains("cannot be read as JSON"));
}

#[test]
fn bad_schemas_are_refused_by_name() {
    for (schema, expected) in [
        (json!({ "$ref": "other.json#/a" }), "another document, other.json#/a"),
        (json!({ "properties": { "a": { "$ref": "#/nowhere" } } }), "nothing at #/nowhere, the $ref at #/properties/a"),
        (json!({ "anyOf": [{ "$ref": "#" }, { "type": "null" }] }), "loop of $ref"),
        (json!({ "items": { "type": "text" } }), "as type, at #/items"),
        (json!({ "pattern": "(" }), "malformed"),
        (json!({ "multipleOf": 0 }), "a positive number"),
        (json!({ "const": [i64::MIN] }), "at most 2^53"),
        (json!({ "unevaluatedProperties": false }), "unevaluatedProperties at #"),
        (json!({ "type": "integer", "exclusiveMinimum": 0, "maximum": 0.5 }), "allows no answer"),
        (json!({ "type": "array", "minItems": 1e18 }), "allows no answer"),
        (json!(7), "needs an object"),
    ] {
        let message = refusal(schema);
        assert!(message.contains(expected), "{message}");
    }
}

#[test]
fn schemas_past_a_limit_are_refused() {
    let nested = |next| json!({ "type": "object", "properties": { "a": next } });
    let either = |index: usize| json!({ "anyOf": [{ "required": [format!("a{index}")] }, { "required": ["b"] }] });
    let patterns = |count, pattern: &dyn Fn(usize) -> String| json!({ "properties": properties(count, |index| json!({ "pattern": pattern(index) })) });
    for (schema, expected) in [
        (chain(300, nested), "levels of nesting"),
        (chain(300, |next| next), "such a chain"),
        ((0..200).fold(json!({}), |inner, _| json!({ "items": inner })), "levels of JSON"),
        (json!({ "properties": properties(10_000, |_| json!({})) }), "properties in one object"),
        (json!({ "anyOf": vec![json!({}); 20_000] }), "subschemas"),
        (json!({ "enum": (0..50_000).collect::<Vec<_>>() }), "enum values"),
        (json!({ "const": "a".repeat(500_000) }), "bytes of property names"),
        (json!({ "description": "a".repeat(2 << 20) }), "bytes of text"),
        (json!({ "allOf": (0..40).map(either).collect::<Vec<_>>() }), "once its choices are written out"),
        (json!({ "pattern": "a?".repeat(10_000) }), "bytes in one pattern"),
        (patterns(100, &|index| format!("{index}{}", "a".repeat(1000))), "all its patterns"),
        (patterns(300, &|index| index.to_string()), "uses of patterns"),
        (json!({ "pattern": "((a{999}){999}){999}" }), "too large"),
        (json!({ "pattern": "(((?:(?=a)){999}){999}){999}" }), "repeat too often"),
        (json!({ "pattern": r"(?i)[\x00-\x{10FFFF}]" }), "ignores case"),
    ] {
        let message = refusal(schema);
        assert!(message.contains(expected), "{expected}: {message}");
    }
}

#[test]
fn the_schemas_of_a_request_share_an_allowance() {
    let (mut allowance, third_of_the_limit) = (SchemaAllowance::default(), json!({ "const": "a".repeat(87_000) }));
    for _ in 0..6 {
        allowance.read(third_of_the_limit.clone()).unwrap();
    }
    assert!(allowance.read(third_of_the_limit).unwrap_err().to_string().contains("twice the limits"));
}

/// llguidance would overflow a thread's usual stack on the first two, and copy 2^60 schemas for the third.
#[test]
fn schemas_at_the_limits_compile() {
    let twice = |mut next: Value| {
        next["type"] = "object".into();
        json!({ "type": "object", "properties": { "a": next, "b": next } })
    };
    for schema in [
        chain(250, |next| json!({ "type": "object", "properties": { "a": next } })),
        chain(120, |next| json!({ "items": next })),
        chain(60, twice),
        json!({ "type": "object", "properties": properties(1000, |_| json!({ "type": "integer" })) }),
        json!({ "enum": (0..5000).map(|index| format!("value {index}")).collect::<Vec<_>>() }),
        json!({ "const": "ab".repeat(100_000) }),
        json!({ "type": "array", "items": { "type": "string", "maxLength": 1e6 }, "maxItems": 1e30 }),
    ] {
        let mut matcher = compile(&Schema::new(schema).unwrap()).unwrap();
        assert!(!matcher.compute_mask().unwrap().is_zero());
    }
}

#[test]
fn a_check_that_would_run_away_is_an_error() {
    let mut doubling = chain(20, |next| json!({ "oneOf": [next, next] }));
    doubling["not"] = json!({ "$ref": doubling.as_object_mut().unwrap().remove("$ref") });
    let backtracking = json!({ "pattern": r"^(a*)*\1(?=b)" });
    let recursive = json!({ "allOf": [{ "allOf": [{ "allOf": [{ "items": { "$ref": "#" } }] }] }] });
    let nested = "[".repeat(120) + &"]".repeat(120);
    for (schema, answer) in [(doubling, "{}"), (backtracking, &format!("\"{}\"", "a".repeat(60))), (recursive, &nested)]
    {
        let message = Schema::new(schema).unwrap().check(answer).unwrap_err().to_string();
        assert!(message.contains("too long to check"), "{message}");
    }
}
