// The public interface of 0.1.0, from tools/record_release.py. Do not edit it.
{
check!([] let widelane::Answer { .. } = any::<widelane::Answer>());
check!([] exactly!(any::<widelane::Answer>().text, String));
check!([] exactly!(any::<widelane::Answer>().ids, Vec<u32>));
check!([] exactly!(any::<widelane::Answer>().finish_reason, widelane::FinishReason));
check!([] exactly!(any::<widelane::Answer>().cached_tokens, usize));
check!([] exactly!(any::<widelane::Answer>().drafted_tokens, usize));
check!([] exactly!(any::<widelane::Answer>().accepted_tokens, usize));
check!([] exactly!(any::<widelane::Answer>().prefill_time, std::time::Duration));
check!([] exactly!(any::<widelane::Answer>().decode_time, std::time::Duration));
implements!([] widelane::Answer: Clone + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);

check!([] let widelane::EngineOptions { .. } = any::<widelane::EngineOptions>());
check!([] exactly!(any::<widelane::EngineOptions>().speculate, bool));
check!([] exactly!(any::<widelane::EngineOptions>().cache_bytes, Option<u64>));
check!([] exactly!(any::<widelane::EngineOptions>().cache_folder, Option<std::path::PathBuf>));
check!([] exactly!(any::<widelane::EngineOptions>().cache_folder_bytes, u64));
implements!([] widelane::EngineOptions: Clone + Default + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);

check!([] match any::<widelane::Error>() { widelane::Error::Io { context: _, source: _ } | widelane::Error::BadModel(_) | widelane::Error::Unsupported(_) | widelane::Error::BadInput(_) | widelane::Error::ContextFull { needed: _, context: _ } | widelane::Error::Download(_) | widelane::Error::Device(_) | _ => () });
check!([] exactly!(field_of!(widelane::Error, widelane::Error::Io, context), String));
check!([] exactly!(field_of!(widelane::Error, widelane::Error::Io, source), std::io::Error));
check!([] exactly!(field_of!(widelane::Error, widelane::Error::BadModel, 0), String));
check!([] exactly!(field_of!(widelane::Error, widelane::Error::Unsupported, 0), String));
check!([] exactly!(field_of!(widelane::Error, widelane::Error::BadInput, 0), String));
check!([] exactly!(field_of!(widelane::Error, widelane::Error::ContextFull, needed), usize));
check!([] exactly!(field_of!(widelane::Error, widelane::Error::ContextFull, context), usize));
check!([] exactly!(field_of!(widelane::Error, widelane::Error::Download, 0), String));
check!([] exactly!(field_of!(widelane::Error, widelane::Error::Device, 0), String));
implements!([] widelane::Error: Send + Sync + Unpin + std::error::Error + std::fmt::Debug + std::fmt::Display);

check!([] match any::<widelane::FinishReason>() { widelane::FinishReason::Stop | widelane::FinishReason::Length | widelane::FinishReason::Cancelled | _ => () });
discriminants!(widelane::FinishReason: Stop = 0, Length = 1, Cancelled = 2);
implements!([] widelane::FinishReason: Clone + Copy + Eq + PartialEq + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);

check!([] let widelane::GenerateOptions { .. } = any::<widelane::GenerateOptions>());
check!([] exactly!(any::<widelane::GenerateOptions>().sampler, widelane::SamplerOptions));
check!([] exactly!(any::<widelane::GenerateOptions>().max_tokens, Option<usize>));
check!([] exactly!(any::<widelane::GenerateOptions>().stops, Vec<String>));
implements!([] widelane::GenerateOptions: Clone + Default + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);

check!([] match any::<widelane::HeadPlacement>() { widelane::HeadPlacement::Auto | widelane::HeadPlacement::Host | widelane::HeadPlacement::Device | _ => () });
discriminants!(widelane::HeadPlacement: Auto = 0, Host = 1, Device = 2);
implements!([] widelane::HeadPlacement: Clone + Copy + Default + Eq + PartialEq + Send + Sync + Unpin + clap::ValueEnum + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);

check!([] match any::<widelane::Isa>() { widelane::Isa::Scalar | widelane::Isa::Avx2 | widelane::Isa::AvxVnni | widelane::Isa::Avx512Vnni | widelane::Isa::Neon | widelane::Isa::Dotprod | widelane::Isa::I8mm | _ => () });
discriminants!(widelane::Isa: Scalar = 0, Avx2 = 1, AvxVnni = 2, Avx512Vnni = 3, Neon = 4, Dotprod = 5, I8mm = 6);
implements!([] widelane::Isa: Clone + Copy + Eq + Ord + PartialEq + PartialOrd + Send + Sync + Unpin + clap::ValueEnum + serde::Serialize + std::fmt::Debug + std::fmt::Display + std::panic::RefUnwindSafe + std::panic::UnwindSafe);
implements!(['de] widelane::Isa: serde::Deserialize<'de>);
signature!([] <widelane::Isa>::available => fn() -> Vec<widelane::Isa>);

check!([] match any::<widelane::KvType>() { widelane::KvType::F16 | widelane::KvType::Q8 | _ => () });
discriminants!(widelane::KvType: F16 = 0, Q8 = 1);
implements!([] widelane::KvType: Clone + Copy + Default + Eq + PartialEq + Send + Sync + Unpin + clap::ValueEnum + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);

check!([] let widelane::LoadOptions { .. } = any::<widelane::LoadOptions>());
check!([] exactly!(any::<widelane::LoadOptions>().threads, Option<usize>));
check!([] exactly!(any::<widelane::LoadOptions>().context, Option<usize>));
check!([] exactly!(any::<widelane::LoadOptions>().batch, usize));
check!([] exactly!(any::<widelane::LoadOptions>().isa, Option<widelane::Isa>));
check!([] exactly!(any::<widelane::LoadOptions>().time_kernels, bool));
check!([] exactly!(any::<widelane::LoadOptions>().kv_type, widelane::KvType));
check!([] exactly!(any::<widelane::LoadOptions>().memory_limit, Option<u64>));
check!([] exactly!(any::<widelane::LoadOptions>().offload, widelane::OffloadOptions));
implements!([] widelane::LoadOptions: Clone + Default + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);

check!([] match any::<widelane::Logits>() { widelane::Logits::None | widelane::Logits::Last | widelane::Logits::All | _ => () });
discriminants!(widelane::Logits: None = 0, Last = 1, All = 2);
implements!([] widelane::Logits: Clone + Copy + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);

check!([] let widelane::Model { .. } = any::<widelane::Model>());
implements!([] widelane::Model: Send + Sync + Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe);
signature!([] <widelane::Model>::dispatch_report => fn(&widelane::Model) -> widelane::Result<widelane::report::DispatchReport>);
signature!([Impl0: AsRef<std::path::Path>] <widelane::Model>::load => fn(Impl0, &widelane::LoadOptions) -> widelane::Result<widelane::Model>);
signature!(['this] <widelane::Model>::file => fn(&'this widelane::Model) -> &'this widelane::gguf::Gguf);
signature!(['this] <widelane::Model>::tokenizer => fn(&'this widelane::Model) -> widelane::Result<&'this widelane::text::Tokenizer>);
signature!([] <widelane::Model>::chat_template => fn(&widelane::Model) -> widelane::Result<widelane::text::ChatTemplate>);
signature!([] <widelane::Model>::vocabulary => fn(&widelane::Model) -> usize);
signature!([] <widelane::Model>::context => fn(&widelane::Model) -> usize);
signature!(['this] <widelane::Model>::options => fn(&'this widelane::Model) -> &'this widelane::LoadOptions);
signature!([] <widelane::Model>::sequence => fn(&widelane::Model) -> widelane::Sequence);
signature!([] <widelane::Model>::forward => fn(&widelane::Model, &mut [widelane::Step<'_>], &mut Vec<f32>) -> widelane::Result<()>);
signature!([] <widelane::Model>::threads => fn(&widelane::Model) -> widelane::report::Threads);
signature!([] <widelane::Model>::bytes_for_each_token => fn(&widelane::Model) -> usize);
signature!([] <widelane::Model>::measure_limits => fn(&widelane::Model) -> widelane::Result<widelane::report::Limits>);
signature!([T, Impl1: FnOnce() -> T] <widelane::Model>::profile => fn(&widelane::Model, Impl1) -> (T, widelane::report::Profile));

check!([] let widelane::OffloadOptions { .. } = any::<widelane::OffloadOptions>());
check!([] exactly!(any::<widelane::OffloadOptions>().plugin, String));
check!([] exactly!(any::<widelane::OffloadOptions>().layers, Option<usize>));
check!([] exactly!(any::<widelane::OffloadOptions>().head, widelane::HeadPlacement));
check!([] exactly!(any::<widelane::OffloadOptions>().device, Option<String>));
check!([] exactly!(any::<widelane::OffloadOptions>().plugin_dir, Option<std::path::PathBuf>));
implements!([] widelane::OffloadOptions: Clone + Default + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);

check!([T, E] exactly!(any::<widelane::Result<T, E>>(), Result<T, E>));

check!([] let widelane::Sampler { .. } = any::<widelane::Sampler>());
implements!([] widelane::Sampler: Clone + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);
signature!([] <widelane::Sampler>::new => fn(widelane::SamplerOptions) -> widelane::Result<widelane::Sampler>);
signature!([] <widelane::Sampler>::seed => fn(&widelane::Sampler) -> u64);
signature!([] <widelane::Sampler>::sample => fn(&mut widelane::Sampler, &[f32], &[u32]) -> widelane::Result<u32>);

check!([] let widelane::SamplerOptions { .. } = any::<widelane::SamplerOptions>());
check!([] exactly!(any::<widelane::SamplerOptions>().temperature, f32));
check!([] exactly!(any::<widelane::SamplerOptions>().top_k, usize));
check!([] exactly!(any::<widelane::SamplerOptions>().top_p, f32));
check!([] exactly!(any::<widelane::SamplerOptions>().min_p, f32));
check!([] exactly!(any::<widelane::SamplerOptions>().repeat_penalty, f32));
check!([] exactly!(any::<widelane::SamplerOptions>().repeat_window, usize));
check!([] exactly!(any::<widelane::SamplerOptions>().presence_penalty, f32));
check!([] exactly!(any::<widelane::SamplerOptions>().frequency_penalty, f32));
check!([] exactly!(any::<widelane::SamplerOptions>().logit_bias, Vec<(u32, f32)>));
check!([] exactly!(any::<widelane::SamplerOptions>().seed, Option<u64>));
implements!([] widelane::SamplerOptions: Clone + Default + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);

check!([] let widelane::Sequence { .. } = any::<widelane::Sequence>());
implements!([] widelane::Sequence: Send + Sync + Unpin + std::panic::RefUnwindSafe + std::panic::UnwindSafe);
signature!(['this] <widelane::Sequence>::tokens => fn(&'this widelane::Sequence) -> &'this [u32]);
signature!([] <widelane::Sequence>::fork => fn(&widelane::Sequence) -> widelane::Result<widelane::Sequence>);
signature!([] <widelane::Sequence>::can_truncate => fn(&widelane::Sequence, usize) -> bool);
signature!([] <widelane::Sequence>::truncate => fn(&mut widelane::Sequence, usize) -> bool);
signature!(['a, Impl1: IntoIterator<Item = &'a widelane::Sequence>] <widelane::Sequence>::bytes_held => fn(Impl1) -> usize);

check!(['m] let widelane::Session { .. } = any::<widelane::Session<'m>>());
implements!(['m] widelane::Session<'m>: Send + Sync + Unpin);
signature!(['m] <widelane::Session<'m>>::new => fn(&'m widelane::Model) -> widelane::Session<'m>);
signature!(['m] <widelane::Session<'m>>::with_options => fn(&'m widelane::Model, Option<&'m widelane::Model>, &widelane::EngineOptions) -> widelane::Result<widelane::Session<'m>>);
signature!(['m, 'this] <widelane::Session<'m>>::tokens => fn(&'this widelane::Session<'m>) -> &'this [u32]);
signature!(['m, 'this] <widelane::Session<'m>>::feed => fn(&'this mut widelane::Session<'m>, &[u32], widelane::Logits) -> widelane::Result<&'this [f32]>);
signature!(['m, Impl1: FnMut(&str) -> std::ops::ControlFlow<()>] <widelane::Session<'m>>::generate => fn(&mut widelane::Session<'m>, &[u32], &widelane::GenerateOptions, Impl1) -> widelane::Result<widelane::Answer>);

check!(['a] let widelane::Step { .. } = any::<widelane::Step<'a>>());
check!(['a] exactly!(any::<widelane::Step<'a>>().sequence, &'a mut widelane::Sequence));
check!(['a] exactly!(any::<widelane::Step<'a>>().tokens, &'a [u32]));
check!(['a] exactly!(any::<widelane::Step<'a>>().logits, widelane::Logits));
implements!(['a] widelane::Step<'a>: Send + Sync + Unpin + std::panic::RefUnwindSafe);
signature!(['a] <widelane::Step<'a>>::new => fn(&'a mut widelane::Sequence, &'a [u32], widelane::Logits) -> widelane::Step<'a>);

check!([] match any::<widelane::gguf::Array>() { widelane::gguf::Array::U8(_) | widelane::gguf::Array::I8(_) | widelane::gguf::Array::U16(_) | widelane::gguf::Array::I16(_) | widelane::gguf::Array::U32(_) | widelane::gguf::Array::I32(_) | widelane::gguf::Array::F32(_) | widelane::gguf::Array::Bool(_) | widelane::gguf::Array::String(_) | widelane::gguf::Array::U64(_) | widelane::gguf::Array::I64(_) | widelane::gguf::Array::F64(_) | widelane::gguf::Array::Nested(_) => () });
check!([] exactly!(field_of!(widelane::gguf::Array, widelane::gguf::Array::U8, 0), Vec<u8>));
check!([] exactly!(field_of!(widelane::gguf::Array, widelane::gguf::Array::I8, 0), Vec<i8>));
check!([] exactly!(field_of!(widelane::gguf::Array, widelane::gguf::Array::U16, 0), Vec<u16>));
check!([] exactly!(field_of!(widelane::gguf::Array, widelane::gguf::Array::I16, 0), Vec<i16>));
check!([] exactly!(field_of!(widelane::gguf::Array, widelane::gguf::Array::U32, 0), Vec<u32>));
check!([] exactly!(field_of!(widelane::gguf::Array, widelane::gguf::Array::I32, 0), Vec<i32>));
check!([] exactly!(field_of!(widelane::gguf::Array, widelane::gguf::Array::F32, 0), Vec<f32>));
check!([] exactly!(field_of!(widelane::gguf::Array, widelane::gguf::Array::Bool, 0), Vec<bool>));
check!([] exactly!(field_of!(widelane::gguf::Array, widelane::gguf::Array::String, 0), Vec<String>));
check!([] exactly!(field_of!(widelane::gguf::Array, widelane::gguf::Array::U64, 0), Vec<u64>));
check!([] exactly!(field_of!(widelane::gguf::Array, widelane::gguf::Array::I64, 0), Vec<i64>));
check!([] exactly!(field_of!(widelane::gguf::Array, widelane::gguf::Array::F64, 0), Vec<f64>));
check!([] exactly!(field_of!(widelane::gguf::Array, widelane::gguf::Array::Nested, 0), Vec<widelane::gguf::Array>));
implements!([] widelane::gguf::Array: Clone + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);
signature!([] <widelane::gguf::Array>::len => fn(&widelane::gguf::Array) -> usize);
signature!([] <widelane::gguf::Array>::get => fn(&widelane::gguf::Array, usize) -> Option<widelane::gguf::Value>);
signature!([] <widelane::gguf::Array>::is_empty => fn(&widelane::gguf::Array) -> bool);
check!([] fn call(a0: &widelane::gguf::Array) -> impl Iterator<Item = widelane::gguf::Value> { <widelane::gguf::Array>::iter(a0) });

check!(['a, This: widelane::gguf::FromValue<'a>] exactly!(const { <This as widelane::gguf::FromValue<'a>>::EXPECTED }, &'static str));
signature!(['a, This: widelane::gguf::FromValue<'a>] <This as widelane::gguf::FromValue<'a>>::from_value => fn(&'a widelane::gguf::Value) -> Option<This>);
check!([] struct Mine; impl<'a> widelane::gguf::FromValue<'a> for Mine { const EXPECTED: &'static str = unreachable!(); fn from_value(_: &'a widelane::gguf::Value) -> Option<Self> { any() } });
implements!(['a] &'a str: widelane::gguf::FromValue<'a>);
implements!(['a] Vec<&'a str>: widelane::gguf::FromValue<'a>);
implements!(['any] Vec<bool>: widelane::gguf::FromValue<'any>);
implements!(['any] Vec<f32>: widelane::gguf::FromValue<'any>);
implements!(['any] Vec<i32>: widelane::gguf::FromValue<'any>);
implements!(['any] Vec<u32>: widelane::gguf::FromValue<'any>);
implements!(['any] Vec<usize>: widelane::gguf::FromValue<'any>);
implements!(['any] bool: widelane::gguf::FromValue<'any>);
implements!(['any] f32: widelane::gguf::FromValue<'any>);
implements!(['any] i32: widelane::gguf::FromValue<'any>);
implements!(['any] u32: widelane::gguf::FromValue<'any>);
implements!(['any] usize: widelane::gguf::FromValue<'any>);

check!([] let widelane::gguf::Gguf { .. } = any::<widelane::gguf::Gguf>());
implements!([] widelane::gguf::Gguf: Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);
signature!([] <widelane::gguf::Gguf>::open => fn(&std::path::Path) -> widelane::Result<widelane::gguf::Gguf>);
signature!(['this] <widelane::gguf::Gguf>::metadata => fn(&'this widelane::gguf::Gguf) -> &'this widelane::gguf::Metadata);
signature!(['this] <widelane::gguf::Gguf>::tensors => fn(&'this widelane::gguf::Gguf) -> &'this [widelane::gguf::Tensor]);
signature!(['this] <widelane::gguf::Gguf>::tensor => fn(&'this widelane::gguf::Gguf, &str) -> Option<&'this widelane::gguf::Tensor>);
signature!(['this] <widelane::gguf::Gguf>::path => fn(&'this widelane::gguf::Gguf) -> &'this std::path::Path);
signature!([] <widelane::gguf::Gguf>::file_bytes => fn(&widelane::gguf::Gguf) -> u64);

check!([] let widelane::gguf::Metadata { .. } = any::<widelane::gguf::Metadata>());
implements!([] widelane::gguf::Metadata: Clone + Default + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);
implements!([K: Into<String>] widelane::gguf::Metadata: FromIterator<(K, widelane::gguf::Value)>);
signature!(['this] <widelane::gguf::Metadata>::get => fn(&'this widelane::gguf::Metadata, &str) -> Option<&'this widelane::gguf::Value>);
check!([] fn call<'this>(a0: &'this widelane::gguf::Metadata) -> impl ExactSizeIterator<Item = (&'this str, &'this widelane::gguf::Value)> { <widelane::gguf::Metadata>::iter(a0) });
signature!([Impl0: Into<String>, Impl1: Into<widelane::gguf::Value>] <widelane::gguf::Metadata>::insert => fn(&mut widelane::gguf::Metadata, Impl0, Impl1) -> ());
signature!(['a, T: widelane::gguf::FromValue<'a>] <widelane::gguf::Metadata>::optional => fn(&'a widelane::gguf::Metadata, &str) -> widelane::Result<Option<T>>);
signature!(['a, T: widelane::gguf::FromValue<'a>] <widelane::gguf::Metadata>::required => fn(&'a widelane::gguf::Metadata, &str) -> widelane::Result<T>);

check!([] let widelane::gguf::Tensor { .. } = any::<widelane::gguf::Tensor>());
implements!([] widelane::gguf::Tensor: Clone + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);
signature!(['this] <widelane::gguf::Tensor>::name => fn(&'this widelane::gguf::Tensor) -> &'this str);
signature!(['this] <widelane::gguf::Tensor>::dims => fn(&'this widelane::gguf::Tensor) -> &'this [usize]);
signature!([] <widelane::gguf::Tensor>::ty => fn(&widelane::gguf::Tensor) -> widelane::gguf::TensorType);
signature!(['this] <widelane::gguf::Tensor>::bytes => fn(&'this widelane::gguf::Tensor) -> &'this [u8]);
signature!([] <widelane::gguf::Tensor>::release => fn(&widelane::gguf::Tensor, std::ops::Range<usize>) -> ());
signature!([] <widelane::gguf::Tensor>::read_at => fn(&widelane::gguf::Tensor, usize, &mut [u8]) -> widelane::Result<()>);

check!([] let widelane::gguf::TensorInfo { .. } = any::<widelane::gguf::TensorInfo>());
implements!([] widelane::gguf::TensorInfo: Clone + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);
signature!([Impl0: Into<String>] <widelane::gguf::TensorInfo>::new => fn(Impl0, &[usize], widelane::gguf::TensorType) -> widelane::gguf::TensorInfo);

check!([] match any::<widelane::gguf::TensorType>() { widelane::gguf::TensorType::F32 | widelane::gguf::TensorType::F16 | widelane::gguf::TensorType::Q4_0 | widelane::gguf::TensorType::Q4_1 | widelane::gguf::TensorType::Q5_0 | widelane::gguf::TensorType::Q5_1 | widelane::gguf::TensorType::Q8_0 | widelane::gguf::TensorType::Q8_1 | widelane::gguf::TensorType::Q2_K | widelane::gguf::TensorType::Q3_K | widelane::gguf::TensorType::Q4_K | widelane::gguf::TensorType::Q5_K | widelane::gguf::TensorType::Q6_K | widelane::gguf::TensorType::Q8_K | widelane::gguf::TensorType::IQ2_XXS | widelane::gguf::TensorType::IQ2_XS | widelane::gguf::TensorType::IQ3_XXS | widelane::gguf::TensorType::IQ1_S | widelane::gguf::TensorType::IQ4_NL | widelane::gguf::TensorType::IQ3_S | widelane::gguf::TensorType::IQ2_S | widelane::gguf::TensorType::IQ4_XS | widelane::gguf::TensorType::I8 | widelane::gguf::TensorType::I16 | widelane::gguf::TensorType::I32 | widelane::gguf::TensorType::I64 | widelane::gguf::TensorType::F64 | widelane::gguf::TensorType::IQ1_M | widelane::gguf::TensorType::BF16 | widelane::gguf::TensorType::TQ1_0 | widelane::gguf::TensorType::TQ2_0 | widelane::gguf::TensorType::MXFP4 | widelane::gguf::TensorType::NVFP4 | widelane::gguf::TensorType::Q1_0 | widelane::gguf::TensorType::Q2_0 | _ => () });
discriminants!(widelane::gguf::TensorType: F32 = 0, F16 = 1, Q4_0 = 2, Q4_1 = 3, Q5_0 = 6, Q5_1 = 7, Q8_0 = 8, Q8_1 = 9, Q2_K = 10, Q3_K = 11, Q4_K = 12, Q5_K = 13, Q6_K = 14, Q8_K = 15, IQ2_XXS = 16, IQ2_XS = 17, IQ3_XXS = 18, IQ1_S = 19, IQ4_NL = 20, IQ3_S = 21, IQ2_S = 22, IQ4_XS = 23, I8 = 24, I16 = 25, I32 = 26, I64 = 27, F64 = 28, IQ1_M = 29, BF16 = 30, TQ1_0 = 34, TQ2_0 = 35, MXFP4 = 39, NVFP4 = 40, Q1_0 = 41, Q2_0 = 42);
implements!([] widelane::gguf::TensorType: Clone + Copy + Eq + Ord + PartialEq + PartialOrd + Send + Sync + Unpin + std::fmt::Debug + std::fmt::Display + std::hash::Hash + std::panic::RefUnwindSafe + std::panic::UnwindSafe);
signature!([] <widelane::gguf::TensorType>::from_id => fn(u32) -> Option<widelane::gguf::TensorType>);
check!([] const fn call(a0: u32) -> Option<widelane::gguf::TensorType> { <widelane::gguf::TensorType>::from_id(a0) });
signature!([] <widelane::gguf::TensorType>::block_len => fn(widelane::gguf::TensorType) -> usize);
check!([] const fn call(a0: widelane::gguf::TensorType) -> usize { <widelane::gguf::TensorType>::block_len(a0) });
signature!([] <widelane::gguf::TensorType>::block_bytes => fn(widelane::gguf::TensorType) -> usize);
check!([] const fn call(a0: widelane::gguf::TensorType) -> usize { <widelane::gguf::TensorType>::block_bytes(a0) });
signature!([] <widelane::gguf::TensorType>::name => fn(widelane::gguf::TensorType) -> &'static str);
check!([] const fn call(a0: widelane::gguf::TensorType) -> &'static str { <widelane::gguf::TensorType>::name(a0) });
signature!([] <widelane::gguf::TensorType>::id => fn(widelane::gguf::TensorType) -> u32);
check!([] const fn call(a0: widelane::gguf::TensorType) -> u32 { <widelane::gguf::TensorType>::id(a0) });
signature!([] <widelane::gguf::TensorType>::bytes_for => fn(widelane::gguf::TensorType, usize) -> usize);
check!([] const fn call(a0: widelane::gguf::TensorType, a1: usize) -> usize { <widelane::gguf::TensorType>::bytes_for(a0, a1) });

check!([] match any::<widelane::gguf::Value>() { widelane::gguf::Value::U8(_) | widelane::gguf::Value::I8(_) | widelane::gguf::Value::U16(_) | widelane::gguf::Value::I16(_) | widelane::gguf::Value::U32(_) | widelane::gguf::Value::I32(_) | widelane::gguf::Value::F32(_) | widelane::gguf::Value::Bool(_) | widelane::gguf::Value::String(_) | widelane::gguf::Value::U64(_) | widelane::gguf::Value::I64(_) | widelane::gguf::Value::F64(_) | widelane::gguf::Value::Array(_) => () });
check!([] exactly!(field_of!(widelane::gguf::Value, widelane::gguf::Value::U8, 0), u8));
check!([] exactly!(field_of!(widelane::gguf::Value, widelane::gguf::Value::I8, 0), i8));
check!([] exactly!(field_of!(widelane::gguf::Value, widelane::gguf::Value::U16, 0), u16));
check!([] exactly!(field_of!(widelane::gguf::Value, widelane::gguf::Value::I16, 0), i16));
check!([] exactly!(field_of!(widelane::gguf::Value, widelane::gguf::Value::U32, 0), u32));
check!([] exactly!(field_of!(widelane::gguf::Value, widelane::gguf::Value::I32, 0), i32));
check!([] exactly!(field_of!(widelane::gguf::Value, widelane::gguf::Value::F32, 0), f32));
check!([] exactly!(field_of!(widelane::gguf::Value, widelane::gguf::Value::Bool, 0), bool));
check!([] exactly!(field_of!(widelane::gguf::Value, widelane::gguf::Value::String, 0), String));
check!([] exactly!(field_of!(widelane::gguf::Value, widelane::gguf::Value::U64, 0), u64));
check!([] exactly!(field_of!(widelane::gguf::Value, widelane::gguf::Value::I64, 0), i64));
check!([] exactly!(field_of!(widelane::gguf::Value, widelane::gguf::Value::F64, 0), f64));
check!([] exactly!(field_of!(widelane::gguf::Value, widelane::gguf::Value::Array, 0), widelane::gguf::Array));
implements!([] widelane::gguf::Value: Clone + From<String> + From<Vec<String>> + From<Vec<bool>> + From<Vec<f32>> + From<Vec<f64>> + From<Vec<i16>> + From<Vec<i32>> + From<Vec<i64>> + From<Vec<i8>> + From<Vec<u16>> + From<Vec<u32>> + From<Vec<u64>> + From<Vec<u8>> + From<bool> + From<f32> + From<f64> + From<i16> + From<i32> + From<i64> + From<i8> + From<u16> + From<u32> + From<u64> + From<u8> + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::fmt::Display + std::panic::RefUnwindSafe + std::panic::UnwindSafe);
implements!(['any] widelane::gguf::Value: From<&'any str>);

check!([] let widelane::gguf::Writer { .. } = any::<widelane::gguf::Writer>());
implements!([] widelane::gguf::Writer: Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);
signature!([] <widelane::gguf::Writer>::create => fn(&std::path::Path, &widelane::gguf::Metadata, &[widelane::gguf::TensorInfo]) -> widelane::Result<widelane::gguf::Writer>);
signature!([] <widelane::gguf::Writer>::write => fn(&mut widelane::gguf::Writer, &[u8]) -> widelane::Result<()>);
signature!([] <widelane::gguf::Writer>::finish => fn(widelane::gguf::Writer) -> widelane::Result<()>);

check!([] exactly!(const { widelane::import::DEFAULT_MODEL }, &str));

check!([] match any::<widelane::import::FileType>() { widelane::import::FileType::Q4_K_M | widelane::import::FileType::Q4_K_S | widelane::import::FileType::Q5_K_M | widelane::import::FileType::Q5_K_S | widelane::import::FileType::Q6_K | widelane::import::FileType::Q8_0 | widelane::import::FileType::Q4_0 | widelane::import::FileType::F16 | widelane::import::FileType::BF16 | widelane::import::FileType::F32 | _ => () });
discriminants!(widelane::import::FileType: Q4_K_M = 15, Q4_K_S = 14, Q5_K_M = 17, Q5_K_S = 16, Q6_K = 18, Q8_0 = 7, Q4_0 = 2, F16 = 1, BF16 = 32, F32 = 0);
implements!([] widelane::import::FileType: Clone + Copy + Default + Eq + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::fmt::Display + std::hash::Hash + std::panic::RefUnwindSafe + std::panic::UnwindSafe + std::str::FromStr<Err = widelane::Error>);
check!([] exactly!(const { <widelane::import::FileType>::ALL }, &[widelane::import::FileType]));

signature!([] widelane::import::cache_dir => fn() -> Option<std::path::PathBuf>);

signature!([] widelane::import::quantize => fn(&str, &std::path::Path, widelane::import::FileType) -> widelane::Result<()>);

signature!([] widelane::import::resolve => fn(&str) -> widelane::Result<std::path::PathBuf>);

check!([] let widelane::report::DispatchReport { .. } = any::<widelane::report::DispatchReport>());
check!([] exactly!(any::<widelane::report::DispatchReport>().host, widelane::report::Host));
check!([] exactly!(any::<widelane::report::DispatchReport>().threads, widelane::report::Threads));
check!([] exactly!(any::<widelane::report::DispatchReport>().tensors, Vec<widelane::report::KernelRow>));
check!([] exactly!(any::<widelane::report::DispatchReport>().operations, Vec<widelane::report::KernelRow>));
check!([] exactly!(any::<widelane::report::DispatchReport>().plugins, Vec<widelane::report::PluginRow>));
check!([] exactly!(any::<widelane::report::DispatchReport>().faults, Vec<String>));
implements!([] widelane::report::DispatchReport: Clone + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);
signature!([] <widelane::report::DispatchReport>::for_host => fn(&widelane::LoadOptions) -> widelane::Result<widelane::report::DispatchReport>);

check!([] let widelane::report::Host { .. } = any::<widelane::report::Host>());
check!([] exactly!(any::<widelane::report::Host>().cpu, String));
check!([] exactly!(any::<widelane::report::Host>().features, Vec<&'static str>));
check!([] exactly!(any::<widelane::report::Host>().isas, Vec<widelane::Isa>));
implements!([] widelane::report::Host: Clone + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);
signature!([] <widelane::report::Host>::detect => fn() -> widelane::report::Host);

check!([] let widelane::report::KernelRow { .. } = any::<widelane::report::KernelRow>());
check!([] exactly!(any::<widelane::report::KernelRow>().name, String));
check!([] exactly!(any::<widelane::report::KernelRow>().ty, String));
check!([] exactly!(any::<widelane::report::KernelRow>().shape, Vec<usize>));
check!([] exactly!(any::<widelane::report::KernelRow>().bytes, usize));
check!([] exactly!(any::<widelane::report::KernelRow>().phase, widelane::report::Phase));
check!([] exactly!(any::<widelane::report::KernelRow>().device, String));
check!([] exactly!(any::<widelane::report::KernelRow>().kernel, String));
check!([] exactly!(any::<widelane::report::KernelRow>().isa, String));
check!([] exactly!(any::<widelane::report::KernelRow>().widest_isa, String));
check!([] exactly!(any::<widelane::report::KernelRow>().reason, String));
check!([] exactly!(any::<widelane::report::KernelRow>().calls, u64));
check!([] exactly!(any::<widelane::report::KernelRow>().timings, Vec<widelane::report::Timing>));
implements!([] widelane::report::KernelRow: Clone + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);

check!([] let widelane::report::Limits { .. } = any::<widelane::report::Limits>());
check!([] exactly!(any::<widelane::report::Limits>().read_gb_s, f64));
check!([] exactly!(any::<widelane::report::Limits>().gemm_gmacs, f64));
implements!([] widelane::report::Limits: Clone + Copy + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);

check!([] let widelane::report::MemoryNeed { .. } = any::<widelane::report::MemoryNeed>());
check!([] exactly!(any::<widelane::report::MemoryNeed>().weights, u64));
check!([] exactly!(any::<widelane::report::MemoryNeed>().working, u64));
check!([] exactly!(any::<widelane::report::MemoryNeed>().state, u64));
check!([] exactly!(any::<widelane::report::MemoryNeed>().context, usize));
implements!([] widelane::report::MemoryNeed: Clone + Copy + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);
signature!([] <widelane::report::MemoryNeed>::of => fn(&widelane::gguf::Gguf, &widelane::LoadOptions) -> widelane::Result<widelane::report::MemoryNeed>);
signature!([] <widelane::report::MemoryNeed>::total => fn(&widelane::report::MemoryNeed) -> u64);

check!([] match any::<widelane::report::Phase>() { widelane::report::Phase::Prefill | widelane::report::Phase::Decode => () });
discriminants!(widelane::report::Phase: Prefill = 0, Decode = 1);
implements!([] widelane::report::Phase: Clone + Copy + Eq + Ord + PartialEq + PartialOrd + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::fmt::Display + std::panic::RefUnwindSafe + std::panic::UnwindSafe);

check!([] let widelane::report::PluginRow { .. } = any::<widelane::report::PluginRow>());
check!([] exactly!(any::<widelane::report::PluginRow>().name, String));
check!([] exactly!(any::<widelane::report::PluginRow>().path, String));
check!([] exactly!(any::<widelane::report::PluginRow>().status, &'static str));
check!([] exactly!(any::<widelane::report::PluginRow>().reason, String));
check!([] exactly!(any::<widelane::report::PluginRow>().device, Option<String>));
check!([] exactly!(any::<widelane::report::PluginRow>().exact, Option<bool>));
check!([] exactly!(any::<widelane::report::PluginRow>().weight_bytes_loaded, u64));
check!([] exactly!(any::<widelane::report::PluginRow>().weight_bytes_since_load, u64));
implements!([] widelane::report::PluginRow: Clone + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);

check!([] let widelane::report::Profile { .. } = any::<widelane::report::Profile>());
implements!([] widelane::report::Profile: Default + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);
signature!(['this] <widelane::report::Profile>::rows => fn(&'this widelane::report::Profile) -> &'this [widelane::report::ProfileRow]);

check!([] let widelane::report::ProfileRow { .. } = any::<widelane::report::ProfileRow>());
check!([] exactly!(any::<widelane::report::ProfileRow>().phase, widelane::report::Phase));
check!([] exactly!(any::<widelane::report::ProfileRow>().role, &'static str));
check!([] exactly!(any::<widelane::report::ProfileRow>().batch, usize));
check!([] exactly!(any::<widelane::report::ProfileRow>().calls, u64));
check!([] exactly!(any::<widelane::report::ProfileRow>().seconds, f64));
check!([] exactly!(any::<widelane::report::ProfileRow>().serial_seconds, f64));
check!([] exactly!(any::<widelane::report::ProfileRow>().wait_seconds, f64));
check!([] exactly!(any::<widelane::report::ProfileRow>().bytes, u64));
check!([] exactly!(any::<widelane::report::ProfileRow>().multiply_adds, u64));
implements!([] widelane::report::ProfileRow: Clone + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);

check!([] let widelane::report::Threads { .. } = any::<widelane::report::Threads>());
check!([] exactly!(any::<widelane::report::Threads>().prefill, usize));
check!([] exactly!(any::<widelane::report::Threads>().decode, usize));
implements!([] widelane::report::Threads: Clone + Copy + Eq + PartialEq + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);
signature!([] <widelane::report::Threads>::detect => fn() -> widelane::report::Threads);

check!([] let widelane::report::Timing { .. } = any::<widelane::report::Timing>());
check!([] exactly!(any::<widelane::report::Timing>().isa, widelane::Isa));
check!([] exactly!(any::<widelane::report::Timing>().gmacs, f64));
implements!([] widelane::report::Timing: Clone + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);
implements!(['de] widelane::report::Timing: serde::Deserialize<'de>);

check!([] let widelane::server::ServerOptions { .. } = any::<widelane::server::ServerOptions>());
check!([] exactly!(any::<widelane::server::ServerOptions>().name, Option<String>));
check!([] exactly!(any::<widelane::server::ServerOptions>().api_key, Option<String>));
check!([] exactly!(any::<widelane::server::ServerOptions>().parallel, usize));
check!([] exactly!(any::<widelane::server::ServerOptions>().queue, usize));
check!([] exactly!(any::<widelane::server::ServerOptions>().body_bytes, usize));
check!([] exactly!(any::<widelane::server::ServerOptions>().keep_alive, std::time::Duration));
check!([] exactly!(any::<widelane::server::ServerOptions>().grace, std::time::Duration));
check!([] exactly!(any::<widelane::server::ServerOptions>().engine, widelane::EngineOptions));
implements!([] widelane::server::ServerOptions: Clone + Default + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);

signature!([] widelane::server::serve => fn(std::sync::Arc<widelane::Model>, Option<&widelane::Model>, std::net::TcpListener, &widelane::server::ServerOptions) -> widelane::Result<()>);

check!([] let widelane::text::ChatOptions { .. } = any::<widelane::text::ChatOptions>());
check!([] exactly!(any::<widelane::text::ChatOptions>().tools, Vec<serde_json::Value>));
check!([] exactly!(any::<widelane::text::ChatOptions>().thinking, Option<bool>));
check!([] exactly!(any::<widelane::text::ChatOptions>().add_generation_prompt, bool));
implements!([] widelane::text::ChatOptions: Clone + Default + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);

check!([] let widelane::text::ChatTemplate { .. } = any::<widelane::text::ChatTemplate>());
implements!([] widelane::text::ChatTemplate: Clone + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);
signature!([] <widelane::text::ChatTemplate>::from_metadata => fn(&widelane::gguf::Metadata) -> widelane::Result<widelane::text::ChatTemplate>);
signature!(['this] <widelane::text::ChatTemplate>::source => fn(&'this widelane::text::ChatTemplate, &widelane::text::ChatOptions) -> &'this str);
signature!([] <widelane::text::ChatTemplate>::render => fn(&widelane::text::ChatTemplate, &[widelane::text::Message], &widelane::text::ChatOptions) -> widelane::Result<String>);
signature!([] <widelane::text::ChatTemplate>::encode => fn(&widelane::text::ChatTemplate, &widelane::text::Tokenizer, &[widelane::text::Message], &widelane::text::ChatOptions) -> widelane::Result<Vec<u32>>);

check!([] let widelane::text::FunctionCall { .. } = any::<widelane::text::FunctionCall>());
check!([] exactly!(any::<widelane::text::FunctionCall>().name, String));
check!([] exactly!(any::<widelane::text::FunctionCall>().arguments, String));
implements!([] widelane::text::FunctionCall: Clone + PartialEq + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);
implements!(['de] widelane::text::FunctionCall: serde::Deserialize<'de>);

check!([] exactly!(const { widelane::text::MAX_PROMPT_BYTES }, usize));

check!([] let widelane::text::Message { .. } = any::<widelane::text::Message>());
check!([] exactly!(any::<widelane::text::Message>().role, widelane::text::Role));
check!([] exactly!(any::<widelane::text::Message>().content, String));
check!([] exactly!(any::<widelane::text::Message>().reasoning_content, Option<String>));
check!([] exactly!(any::<widelane::text::Message>().tool_calls, Vec<widelane::text::ToolCall>));
check!([] exactly!(any::<widelane::text::Message>().tool_call_id, Option<String>));
check!([] exactly!(any::<widelane::text::Message>().name, Option<String>));
implements!([] widelane::text::Message: Clone + PartialEq + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);
implements!(['de] widelane::text::Message: serde::Deserialize<'de>);
signature!([Impl0: Into<String>] <widelane::text::Message>::new => fn(widelane::text::Role, Impl0) -> widelane::text::Message);
signature!([Impl0: Into<String>] <widelane::text::Message>::system => fn(Impl0) -> widelane::text::Message);
signature!([Impl0: Into<String>] <widelane::text::Message>::user => fn(Impl0) -> widelane::text::Message);
signature!([Impl0: Into<String>] <widelane::text::Message>::assistant => fn(Impl0) -> widelane::text::Message);
signature!([Impl0: Into<String>, Impl1: Into<String>] <widelane::text::Message>::tool => fn(Impl0, Impl1) -> widelane::text::Message);

check!([] let widelane::text::ReplyParser { .. } = any::<widelane::text::ReplyParser>());
implements!([] widelane::text::ReplyParser: Clone + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);
signature!([] <widelane::text::ReplyParser>::new => fn(&str, &[serde_json::Value], &str) -> widelane::text::ReplyParser);
check!([] fn call(a0: &widelane::text::ReplyParser) -> impl Iterator<Item = &'static str> { <widelane::text::ReplyParser>::markers(a0) });
signature!([] <widelane::text::ReplyParser>::push => fn(&mut widelane::text::ReplyParser, &str) -> Vec<widelane::text::ReplyPart>);
signature!([] <widelane::text::ReplyParser>::finish => fn(widelane::text::ReplyParser) -> Vec<widelane::text::ReplyPart>);

check!([] match any::<widelane::text::ReplyPart>() { widelane::text::ReplyPart::Reasoning(_) | widelane::text::ReplyPart::Text(_) | widelane::text::ReplyPart::Call(_) | _ => () });
check!([] exactly!(field_of!(widelane::text::ReplyPart, widelane::text::ReplyPart::Reasoning, 0), String));
check!([] exactly!(field_of!(widelane::text::ReplyPart, widelane::text::ReplyPart::Text, 0), String));
check!([] exactly!(field_of!(widelane::text::ReplyPart, widelane::text::ReplyPart::Call, 0), widelane::text::FunctionCall));
implements!([] widelane::text::ReplyPart: Clone + PartialEq + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);

check!([] match any::<widelane::text::Role>() { widelane::text::Role::System | widelane::text::Role::User | widelane::text::Role::Assistant | widelane::text::Role::Tool | _ => () });
discriminants!(widelane::text::Role: System = 0, User = 1, Assistant = 2, Tool = 3);
implements!([] widelane::text::Role: Clone + Copy + Eq + PartialEq + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);
implements!(['de] widelane::text::Role: serde::Deserialize<'de>);

check!([] let widelane::text::TextStream { .. } = any::<widelane::text::TextStream>());
implements!([] widelane::text::TextStream: Clone + Default + Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);
signature!([] <widelane::text::TextStream>::new => fn(Vec<String>) -> widelane::text::TextStream);
signature!([] <widelane::text::TextStream>::push => fn(&mut widelane::text::TextStream, &[u8]) -> String);
signature!([] <widelane::text::TextStream>::stopped => fn(&widelane::text::TextStream) -> bool);
signature!([] <widelane::text::TextStream>::finish => fn(&mut widelane::text::TextStream) -> String);

check!([] let widelane::text::Tokenizer { .. } = any::<widelane::text::Tokenizer>());
implements!([] widelane::text::Tokenizer: Send + Sync + Unpin + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);
signature!([] <widelane::text::Tokenizer>::from_metadata => fn(&widelane::gguf::Metadata) -> widelane::Result<widelane::text::Tokenizer>);
signature!([] <widelane::text::Tokenizer>::encode => fn(&widelane::text::Tokenizer, &str) -> widelane::Result<Vec<u32>>);
signature!([] <widelane::text::Tokenizer>::encode_raw_prompt => fn(&widelane::text::Tokenizer, &str) -> widelane::Result<Vec<u32>>);
signature!([] <widelane::text::Tokenizer>::encode_markup => fn(&widelane::text::Tokenizer, &str) -> widelane::Result<Vec<u32>>);
signature!([] <widelane::text::Tokenizer>::decode => fn(&widelane::text::Tokenizer, &[u32]) -> String);
signature!(['this] <widelane::text::Tokenizer>::token_bytes => fn(&'this widelane::text::Tokenizer, u32) -> &'this [u8]);
signature!([] <widelane::text::Tokenizer>::token_id => fn(&widelane::text::Tokenizer, &str) -> Option<u32>);
signature!([] <widelane::text::Tokenizer>::is_control => fn(&widelane::text::Tokenizer, u32) -> bool);
signature!([] <widelane::text::Tokenizer>::ends_generation => fn(&widelane::text::Tokenizer, u32) -> bool);
signature!([] <widelane::text::Tokenizer>::bos => fn(&widelane::text::Tokenizer) -> Option<u32>);
signature!([] <widelane::text::Tokenizer>::eos => fn(&widelane::text::Tokenizer) -> Option<u32>);
signature!([] <widelane::text::Tokenizer>::adds_bos => fn(&widelane::text::Tokenizer) -> bool);
signature!([] <widelane::text::Tokenizer>::len => fn(&widelane::text::Tokenizer) -> usize);

check!([] let widelane::text::ToolCall { .. } = any::<widelane::text::ToolCall>());
check!([] exactly!(any::<widelane::text::ToolCall>().id, String));
check!([] exactly!(any::<widelane::text::ToolCall>().function, widelane::text::FunctionCall));
implements!([] widelane::text::ToolCall: Clone + PartialEq + Send + Sync + Unpin + serde::Serialize + std::fmt::Debug + std::panic::RefUnwindSafe + std::panic::UnwindSafe);
implements!(['de] widelane::text::ToolCall: serde::Deserialize<'de>);
signature!([Impl0: Into<String>, Impl1: Into<String>, Impl2: Into<String>] <widelane::text::ToolCall>::new => fn(Impl0, Impl1, Impl2) -> widelane::text::ToolCall);

signature!([] widelane::text::prompt_from_bytes => fn(Vec<u8>) -> widelane::Result<String>);
}
