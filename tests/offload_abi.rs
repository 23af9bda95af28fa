//! Holds the C headers and their Rust twins together: a C compiler must agree with each of Rust's offsets and constants.

use std::mem::offset_of;
use std::path::Path;
use std::process::Command;

use widelane_plugin::abi;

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
fn c_and_rust_agree_on_version_1() {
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
    assert_header_agrees("widelane_plugin.h", &layouts, &constants);
}

#[test]
fn c_and_rust_agree_on_version_2() {
    use widelane_plugin::sublayers as abi;
    let layouts = layouts! {
        Options wl_options_2 { common memory_limit panel_layout }
        DeviceInfo wl_device_info_2 { common link_bytes_per_second }
        Attention wl_attention_2 { common cache_of value_epsilon }
        Ffn wl_ffn { gate up down activation }
        Experts wl_experts {
            router routed gate_stride up_stride down_stride scales shared shared_gate
            router_norm routed_input_norm routed_output_norm shared_output_norm count used
        }
        LayerInput wl_layer_input { gate projection first row_length }
        Finish wl_finish { scales bias matrix_id }
        Routing wl_routing { preferences sigmoid normalised groups groups_used scale }
        Extended wl_extended { body finishes sinks routing narrowing kind finish_count }
        Sublayer wl_sublayer { body kind index norm output_norm output_scale residual_scale }
        Cost wl_cost_2 { common expert_bytes }
        Lodging wl_lodging { panels kept kept_bytes first_id place }
        Pieces wl_pieces { starts first count }
        Host wl_host { context run_experts }
        Pass wl_pass_2 { common layer_inputs visits host first count }
        Traffic wl_traffic { held_picks streamed_picks host_picks bytes_streamed held_experts experts peak_bytes }
        Plugin wl_plugin_2 {
            size abi_version exact open close check_sublayer check_head load_sublayer load_head unload_head finish_load
            new_state free_state export_state import_state forward take_usage weight_bytes_sent traffic
        }
    };
    let constants = constants! {
        ABI_VERSION_2 NO_DRIVER PANEL_LAYOUT OWN_CACHE NOT_ON_HOST RESIDENT SHARED VISITOR
        BODY_ATTENTION BODY_DELTA BODY_FFN BODY_EXPERTS BODY_LAYER_INPUT BODY_EXTENDED CLAMPED SQUARED_RELU
    };
    assert_header_agrees("widelane_sublayers.h", &layouts, &constants);
}

/// The lists must also name every structure and constant that the header has.
fn assert_header_agrees(header: &str, layouts: &[(String, usize)], constants: &[(String, usize)]) {
    let folder = Path::new(env!("CARGO_MANIFEST_DIR")).join("csrc");
    let text = std::fs::read_to_string(folder.join(header)).unwrap();
    assert_eq!(text.matches("#define WL_").count(), constants.len());
    let structures = layouts.iter().filter(|(expression, _)| expression.starts_with("sizeof(wl_")).count();
    assert_eq!(text.matches("\n} wl_").count(), structures);

    let mut source = format!("#include <stddef.h>\n{text}");
    for (expression, value) in layouts.iter().chain(constants) {
        let expression = expression.replace("r#", "");
        source += &format!("_Static_assert({expression} == {value}u, \"{expression}\");\n");
    }
    let file = tempfile::Builder::new().suffix(".c").tempfile().unwrap();
    std::fs::write(&file, source).unwrap();
    let output = Command::new("cc")
        .args(["-std=c11", "-pedantic-errors", "-fsyntax-only", "-I"])
        .arg(folder)
        .arg(file.path())
        .output();
    let output = output.unwrap();
    assert!(output.status.success(), "{}", String::from_utf8_lossy(&output.stderr));
}

#[test]
fn long_text_is_cut_between_characters() {
    assert_eq!(abi::Text::from("é".repeat(300).as_str()).to_string(), "é".repeat(255));
}
