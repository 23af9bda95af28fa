//! Holds the C header and its Rust twin together: a C compiler must agree with each of Rust's offsets and constants.

use widelane_plugin::abi;

use std::mem::offset_of;
use std::process::Command;

const HEADER: &str = include_str!("../csrc/widelane_plugin.h");

fn field_size<S, F>(_: fn(&S) -> &F) -> usize {
    size_of::<F>()
}

/// C expressions, each with the value that Rust gives it. The pattern makes sure that no field is left out.
macro_rules! layouts {
    ($($rust:ident $c:ident { $($field:ident)* })*) => {
        [$(vec![
            (format!("sizeof({})", stringify!($c)), size_of::<abi::$rust>()),
            $((format!("offsetof({}, {})", stringify!($c), stringify!($field)), offset_of!(abi::$rust, $field)),
            (format!("sizeof((({} *)0)->{})", stringify!($c), stringify!($field)),
                field_size(|it: &abi::$rust| &it.$field)),)*
        ], {
            let _ = |abi::$rust { $($field: _),* }: abi::$rust| ();
            Vec::new()
        }),*].concat()
    };
}

macro_rules! constants {
    ($($name:ident)*) => { [$((format!("WL_{}", stringify!($name)), abi::$name as usize)),*] };
}

#[test]
fn c_and_rust_agree() {
    let layouts = layouts! {
        Text wl_text { bytes }
        Options wl_options { device cache_dir width batch kv_type }
        DeviceInfo wl_device_info { name description free_bytes exact longest_context }
        Matrix wl_matrix { name data bytes id r#type rows depth }
        Norm wl_norm { weights epsilon }
        Attention wl_attention {
            query key value output query_bias key_bias value_bias query_norm key_norm
            heads kv_heads head_size window rope rotated pairing gated scale
        }
        Delta wl_delta {
            qkv gate alpha beta output convolution decay_rates decay_biases norm key_heads value_heads head_size taps
        }
        Layer wl_layer { attention delta mixer_norm ffn_norm gate up down index activation }
        Head wl_head { norm matrix }
        Cost wl_cost { fixed_bytes token_bytes working_bytes }
        Part wl_part { state position rows wanted }
        Pass wl_pass { parts residual angles logits part_count rows run }
        Usage wl_usage { kernel note calls }
        Plugin wl_plugin {
            size abi_version exact open close check_layer check_head load_layers load_head unload_head
            new_state free_state forward take_usage weight_bytes_sent
        }
    };
    let constants = constants! {
        ABI_VERSION OK DECLINED NO_MEMORY UNAVAILABLE FAILED KV_F16 KV_Q8 PAIR_ADJACENT PAIR_HALVES SILU GELU NO_RUN
        PREFILL DECODE
    };
    assert_eq!(HEADER.matches("#define WL_").count(), constants.len());
    let structures = layouts.iter().filter(|(expression, _)| expression.starts_with("sizeof(wl_")).count();
    assert_eq!(HEADER.matches("\n} wl_").count(), structures);

    let mut source = format!("#include <stddef.h>\n{HEADER}");
    for (expression, value) in layouts.iter().chain(&constants) {
        let expression = expression.replace("r#", "");
        source += &format!("_Static_assert({expression} == {value}u, \"{expression}\");\n");
    }
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    let output = Command::new("cc").args(["-std=c11", "-pedantic-errors", "-fsyntax-only"]).arg(file.path()).output();
    let output = output.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn long_text_is_cut_between_characters() {
    assert_eq!(abi::Text::from("é".repeat(300).as_str()).to_string(), "é".repeat(255));
}
