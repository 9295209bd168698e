// The kvx dialect: what a compressed KV cache stores, and how. docs/dialect.md is its reference.

include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpAsmInterface.td"
include "mlir/IR/OpBase.td"
include "mlir/IR/SymbolInterfaces.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Kvx_Dialect : Dialect {
  let name = "kvx";
  let cppNamespace = "::kvx";
  let summary = "Compressed KV caches, their number formats and their eviction policies";
}

class Kvx_Enum<string name, string summary, list<I32EnumAttrCase> cases>
    : I32EnumAttr<name, summary, cases> {
  let cppNamespace = "::kvx";
}

def Kvx_LevelKind : Kvx_Enum<"LevelKind", "what a code stands for",
    [I32EnumAttrCase<"Uniform", 0, "uniform">, I32EnumAttrCase<"Centered", 1, "centered">,
     I32EnumAttrCase<"E4M3", 2, "e4m3">, I32EnumAttrCase<"E5M2", 3, "e5m2">,
     I32EnumAttrCase<"Table", 4, "table">, I32EnumAttrCase<"Symmetric", 5, "symmetric">,
     I32EnumAttrCase<"E2M1", 6, "e2m1">]>;

def Kvx_StoredType : Kvx_Enum<"StoredType", "the type that a parameter is stored in",
    [I32EnumAttrCase<"F16", 0, "f16">, I32EnumAttrCase<"BF16", 1, "bf16">,
     I32EnumAttrCase<"F32", 2, "f32">, I32EnumAttrCase<"Model", 3, "dtype">,
     I32EnumAttrCase<"E4M3", 4, "e4m3">, I32EnumAttrCase<"E8M0", 5, "e8m0">]>;

def Kvx_ModelType : Kvx_Enum<"ModelType", "a model's 16-bit type",
    [I32EnumAttrCase<"F16", 0, "f16">, I32EnumAttrCase<"BF16", 1, "bf16">]>;

def Kvx_ResidualKind : Kvx_Enum<"ResidualKind", "how exact tokens leave the residual",
    [I32EnumAttrCase<"Block", 0, "block">, I32EnumAttrCase<"Sliding", 1, "sliding">,
     I32EnumAttrCase<"None", 2, "none">]>;

// These four are in the order of their twins in spec.h.
def Kvx_SignalKind : Kvx_Enum<"SignalKind", "what a policy can know of a token",
    [I32EnumAttrCase<"Attention", 0, "attention">,
     I32EnumAttrCase<"LastAttention", 1, "last_attention">,
     I32EnumAttrCase<"Queries", 2, "queries">, I32EnumAttrCase<"KeyNorm", 3, "key_norm">,
     I32EnumAttrCase<"ValueNorm", 4, "value_norm">, I32EnumAttrCase<"Hint", 5, "hint">,
     I32EnumAttrCase<"Votes", 6, "votes">, I32EnumAttrCase<"Age", 7, "age">,
     I32EnumAttrCase<"Recency", 8, "recency">, I32EnumAttrCase<"Prompt", 9, "prompt">,
     I32EnumAttrCase<"MaxAttention", 10, "max_attention">]>;

def Kvx_WhenKind : Kvx_Enum<"WhenKind", "when a policy evicts",
    [I32EnumAttrCase<"AfterPrompt", 0, "prefill">, I32EnumAttrCase<"Always", 1, "every_step">]>;

def Kvx_ScopeKind : Kvx_Enum<"ScopeKind", "which streams choose together",
    [I32EnumAttrCase<"EachStream", 0, "each_head">,
     I32EnumAttrCase<"SharedBudget", 1, "shared_budget">,
     I32EnumAttrCase<"OneSetPerLayer", 2, "each_layer">,
     I32EnumAttrCase<"OneSet", 3, "all_layers">]>;

def Kvx_PoolingKind : Kvx_Enum<"PoolingKind", "how neighbours' priorities are combined",
    [I32EnumAttrCase<"None", 0, "none">, I32EnumAttrCase<"Average", 1, "average">,
     I32EnumAttrCase<"Maximum", 2, "maximum">]>;

defvar Kvx_Count = OptionalAttr<SI32Attr>;
defvar Kvx_Number = OptionalAttr<F32Attr>;

class Kvx_Op<string mnemonic, list<Trait> traits = []> : Op<Kvx_Dialect, mnemonic, traits>;

// These are parsed, printed and verified in format_ops.cpp, policy_ops.cpp and cache_ops.cpp.
class Kvx_Declaration<string mnemonic, list<Trait> traits = []> : Kvx_Op<mnemonic, traits> {
  let hasCustomAssemblyFormat = 1;
  let hasVerifier = 1;
}

class Kvx_Section<string mnemonic, list<Trait> traits = []>
    : Kvx_Declaration<mnemonic, traits # [IsolatedFromAbove, NoRegionArguments, NoTerminator]> {
  let regions = (region SizedRegion<1>:$body);
}

def Kvx_VersionOp : Kvx_Declaration<"version"> {
  let summary = "The version of the language that the file is written in";
  let arguments = (ins SI32Attr:$number);
}

// ---- Formats -----------------------------------------------------------------------------------

def Kvx_FormatOp : Kvx_Section<"format", [Symbol]> {
  let summary = "A number format: value = scale * level(code) + offset";
  let arguments = (ins SymbolNameAttr:$sym_name, Kvx_LevelKind:$levels,
                       OptionalAttr<TypedArrayAttrBase<DenseF32ArrayAttr, "tables">>:$tables,
                       UnitAttr:$ties_up,
                       Kvx_Count:$least_bits, Kvx_Count:$most_bits);
  let extraClassDeclaration = [{
    // Null if the format has none.
    ParametersOp getParameters();
    EncodeOp getEncode();
    RefitOp getRefit();
    // The longest table that codes of this width can index, or else the shortest.
    llvm::ArrayRef<float> getTable(int bits);
    // The narrowest and widest codes that both the levels and the `bits` clause allow.
    std::pair<int, int> getWidths();
  }];
}

class Kvx_Program<string mnemonic> : Kvx_Declaration<mnemonic,
    [HasParent<"FormatOp">, IsolatedFromAbove,
     DeclareOpInterfaceMethods<OpAsmOpInterface, ["getAsmBlockArgumentNames"]>]> {
  let regions = (region SizedRegion<1>:$body);
}

def Kvx_ParametersOp : Kvx_Program<"parameters"> {
  let summary = "From a group's (min, max, peak, top) to its scale and perhaps its offset";
  let arguments = (ins Kvx_StoredType:$scale_type, OptionalAttr<Kvx_StoredType>:$offset_type);
}

def Kvx_EncodeOp : Kvx_Program<"encode"> {
  let summary = "From (x, the unrounded parameters, top) to a code or a level";
}

def Kvx_RefitOp : Kvx_Program<"refit"> {
  let summary = "From (the parameters, top) to those that are stored, once the codes are chosen";
}

def Kvx_SumOp : Kvx_Declaration<"sum", [Pure, ParentOneOf<["ParametersOp", "RefitOp"]>]> {
  let summary = "The sum over a group of what its body makes of x and, in kvx.refit, of x's level";
  let regions = (region SizedRegion<1>:$body);
  let results = (outs F32:$result);
}

def Kvx_NearestOp : Kvx_Op<"nearest", [Pure]> {
  let summary = "The format's level that is nearest to the value";
  let arguments = (ins F32:$value);
  let results = (outs F32:$result);
  let assemblyFormat = "$value attr-dict";
}

def Kvx_YieldOp : Kvx_Op<"yield",
    [Pure, Terminator, ParentOneOf<["ParametersOp", "EncodeOp", "RefitOp", "SumOp", "PolicyOp"]>]> {
  let summary = "The results of a program";
  let arguments = (ins Variadic<F32>:$values);
  let assemblyFormat = "$values attr-dict";
}

def Kvx_RoundOp : Kvx_Declaration<"round", [Pure]> {
  let summary = "Rounds to a type that parameters are stored in";
  let arguments = (ins F32:$value, TypeAttr:$target);
  let results = (outs F32:$result);
}

def Kvx_NarrowOp : Kvx_Op<"narrow", [Pure]> {
  let summary = "Rounds to f16 if the model is f16 and the group's max - min fits in f16";
  let arguments = (ins F32:$value);
  let results = (outs F32:$result);
  let assemblyFormat = "$value attr-dict";
}

// ---- Policies ----------------------------------------------------------------------------------

// An f64 is a ratio of the prompt's length, an integer counts tokens, and a unit attribute stands
// for the size of the observation window.
defvar Kvx_Amount = OptionalAttr<AnyAttrOf<[F64Attr, SI32Attr, UnitAttr]>>;
defvar Kvx_Settings = (ins Kvx_Amount:$heavy, Kvx_Amount:$recent, Kvx_Count:$pin_first,
    Kvx_Count:$slack, Kvx_Count:$min_length, Kvx_Count:$pyramid, OptionalAttr<Kvx_WhenKind>:$at,
    OptionalAttr<Kvx_ScopeKind>:$scope, OptionalAttr<F64Attr>:$sure, Kvx_Count:$window,
    Kvx_Count:$every, Kvx_Number:$decay, OptionalAttr<Kvx_PoolingKind>:$pool,
    Kvx_Count:$pool_size, Kvx_Number:$threshold, UnitAttr:$simulate);

// Not a symbol, so that a policy may have the name of a format.
def Kvx_PolicyOp : Kvx_Declaration<"policy", [IsolatedFromAbove, NoRegionArguments]> {
  let summary = "From a token's signals to its priority, and the defaults of kvx.evict";
  let arguments = !con((ins StrAttr:$name), Kvx_Settings);
  let regions = (region SizedRegion<1>:$body);
}

def Kvx_SignalOp : Kvx_Op<"signal", [Pure, HasParent<"PolicyOp">]> {
  let summary = "What is known of the token";
  let arguments = (ins Kvx_SignalKind:$signal);
  let results = (outs F32:$result);
  let hasCustomAssemblyFormat = 1;
}

def Kvx_NormalizeOp : Kvx_Op<"normalize", [Pure, HasParent<"PolicyOp">]> {
  let summary = "Divides by the largest magnitude that the value has among the live tokens";
  let arguments = (ins F32:$value);
  let results = (outs F32:$result);
  let assemblyFormat = "$value attr-dict";
}

def Kvx_EvictOp : Kvx_Declaration<"evict", [HasParent<"CacheOp">]> {
  let summary = "The cache's policy, and where it departs from that policy's defaults";
  let arguments = !con((ins FlatSymbolRefAttr:$policy), Kvx_Settings);
}

// ---- Caches ------------------------------------------------------------------------------------

// Not a symbol, so that a cache may have the name of its format.
def Kvx_CacheOp : Kvx_Section<"cache"> {
  let summary = "A model, and how its keys and values are stored";
  let arguments = (ins StrAttr:$name);
}

defvar Kvx_Geometry = (ins Kvx_Count:$q_heads, Kvx_Count:$kv_heads, Kvx_Count:$head_dim,
    Kvx_Count:$value_dim, Kvx_Count:$sliding_window, Kvx_Count:$chunk, Kvx_Number:$softcap,
    Kvx_Number:$scale, UnitAttr:$sinks);

def Kvx_ModelOp : Kvx_Declaration<"model", [HasParent<"CacheOp">]> {
  let summary = "The attention geometry; the command line may supply or replace any of it";
  let arguments = !con((ins Kvx_Count:$layers, OptionalAttr<Kvx_ModelType>:$dtype,
                            UnitAttr:$latent), Kvx_Geometry);
}

// With a format or `none`, a whole layout; with neither, an amendment to the one in force.
// `group` is (tokens, channels), 0 channels being the head dim; `rotation` is (size, stride,
// signed), size 0 suiting the head dim, and empty for none; `mean` is 0 for none, and -1 to suit
// the head dim.
class Kvx_Layout<string mnemonic>
    : Kvx_Declaration<mnemonic, [ParentOneOf<["CacheOp", "LayersOp"]>]> {
  let summary = "How " # mnemonic # " are stored";
  let arguments = (ins OptionalAttr<FlatSymbolRefAttr>:$format, UnitAttr:$none, Kvx_Count:$bits,
                       OptionalAttr<DenseI32ArrayAttr>:$group,
                       OptionalAttr<Kvx_ResidualKind>:$residual, Kvx_Count:$residual_tokens,
                       OptionalAttr<DenseI32ArrayAttr>:$rotation, Kvx_Count:$mean);
}

def Kvx_KeysOp : Kvx_Layout<"keys">;
def Kvx_ValuesOp : Kvx_Layout<"values">;

def Kvx_ExactOp : Kvx_Declaration<"exact", [HasParent<"CacheOp">]> {
  let summary = "How many of a sequence's first tokens stay in 16 bits";
  let arguments = (ins SI32Attr:$first);
}

def Kvx_LayersOp : Kvx_Section<"layers", [HasParent<"CacheOp">]> {
  let summary = "Overrides for the layers from `first` to `last`; -1 is the model's last";
  let arguments = (ins SI32Attr:$first, SI32Attr:$last, SI32Attr:$step);
}

def Kvx_AttentionOp : Kvx_Declaration<"attention", [HasParent<"LayersOp">]> {
  let summary = "Where some layers attend otherwise than kvx.model says, or have no KV cache";
  let arguments = !con((ins UnitAttr:$none), Kvx_Geometry);
}
