// The machine operations of lane IR, the program that one GPU thread runs. The rest of lane IR is
// arith, math, scf, vector and gpu, on i1, i32, i64 and f32.
//
// An i64 address is in device memory; an i32 address is a byte offset into the thread block's
// shared memory. A pair is two 16-bit floats in an i32, the first in its low half.

include "mlir/IR/EnumAttr.td"
include "mlir/IR/OpBase.td"
include "mlir/Interfaces/InferTypeOpInterface.td"
include "mlir/Interfaces/SideEffectInterfaces.td"

def Lane_Dialect : Dialect {
  let name = "lane";
  let cppNamespace = "::kvx::lane";
  let summary = "Machine operations of one GPU thread";
}

def Lane_Half : I32EnumAttr<"Half", "a 16-bit float type",
    [I32EnumAttrCase<"F16", 0, "f16">, I32EnumAttrCase<"BF16", 1, "bf16">]> {
  let cppNamespace = "::kvx::lane";
}

def Lane_Atomic : I32EnumAttr<"Atomic", "an atomic update",
    [I32EnumAttrCase<"Add", 0, "add">,
     I32EnumAttrCase<"Arrive", 1, "arrive">]> {  // adds, and acquires and releases as a fence does
  let cppNamespace = "::kvx::lane";
}

def Lane_Access : I32EnumAttr<"Access", "how device memory is read",
    [I32EnumAttrCase<"Plain", 0, "plain">,
     I32EnumAttrCase<"Coherent", 1, "coherent">,    // sees other thread blocks' fenced writes
     I32EnumAttrCase<"Streaming", 2, "streaming">]> {  // a hint: read once
  let cppNamespace = "::kvx::lane";
}

def Lane_Operand : I32EnumAttr<"Operand", "a matrix's part in a product",
    [I32EnumAttrCase<"A", 0, "a">, I32EnumAttrCase<"B", 1, "b">, I32EnumAttrCase<"Sum", 2, "sum">]> {
  let cppNamespace = "::kvx::lane";
}

def Lane_Address : AnyTypeOf<[I32, I64]>;
def Lane_Words : AnyTypeOf<[I32, FixedVectorOfLengthAndType<[2, 4], [I32]>]>;
def Lane_Accumulator : FixedVectorOfLengthAndType<[4], [F32]>;

class Lane_Op<string mnemonic, list<Trait> traits = []> : Op<Lane_Dialect, mnemonic, traits>;

// ---- Memory ------------------------------------------------------------------------------------

def Lane_LoadOp : Lane_Op<"load", [MemoryEffects<[MemRead]>]> {
  let summary = "Loads aligned words, or with `half` 16 bits of device memory, zero-extended";
  let arguments = (ins Lane_Address:$address, Lane_Access:$access, UnitAttr:$half);
  let results = (outs Lane_Words:$result);
  let assemblyFormat =
      "$access (`half` $half^)? $address attr-dict `:` type($address) `->` type($result)";
}

def Lane_StoreOp : Lane_Op<"store", [MemoryEffects<[MemWrite]>]> {
  let summary = "Stores aligned words, or with `half` the low 16 bits to device memory";
  let arguments = (ins Lane_Address:$address, Lane_Words:$value, UnitAttr:$half);
  let assemblyFormat =
      "(`half` $half^)? $address `,` $value attr-dict `:` type($address) `,` type($value)";
}

def Lane_AtomicOp : Lane_Op<"atomic"> {
  let summary = "Updates an unsigned word of device memory, and gives its old value";
  let arguments = (ins Lane_Atomic:$kind, I64:$address, I32:$value);
  let results = (outs I32:$result);
  let assemblyFormat = "$kind $address `,` $value attr-dict";
}

def Lane_DiscardOp : Lane_Op<"discard"> {
  let summary = "Gives up an aligned line of 128 bytes, which holds any bits until it is written";
  let arguments = (ins I64:$at);
  let assemblyFormat = "$at attr-dict";
}

def Lane_AcquireOp : Lane_Op<"acquire"> {
  let summary = "Loads a word that other thread blocks update, and sees what they wrote before. CUDA only";
  let arguments = (ins I64:$address);
  let results = (outs I32:$result);
  let assemblyFormat = "$address attr-dict";
}

def Lane_FenceOp : Lane_Op<"fence"> {
  let summary = "Acquires and releases device memory, for the whole device";
  let assemblyFormat = "attr-dict";
}

def Lane_SyncSharedOp : Lane_Op<"sync_shared"> {
  let summary = "A barrier for the thread block that orders only shared memory, and so waits for no load";
  let assemblyFormat = "attr-dict";
}

// ---- Numbers -----------------------------------------------------------------------------------

def Lane_PackOp : Lane_Op<"pack", [Pure]> {
  let summary = "Rounds two floats to a pair, to nearest even, keeping subnormals";
  let description = "If `loosely`, either neighbour will do, which on Vulkan is much faster.";
  let arguments = (ins Lane_Half:$element, F32:$low, F32:$high, UnitAttr:$loosely);
  let results = (outs I32:$result);
  let assemblyFormat = "(`loosely` $loosely^)? $element $low `,` $high attr-dict";
}

def Lane_UnpackOp : Lane_Op<"unpack", [Pure]> {
  let summary = "The first float of a pair";
  let arguments = (ins Lane_Half:$element, I32:$pair);
  let results = (outs F32:$result);
  let assemblyFormat = "$element $pair attr-dict";
}

def Lane_Exp2Op : Lane_Op<"exp2", [Pure]> {
  let summary = "An approximate power of two; results too small to be normal may be zero";
  let arguments = (ins F32:$power);
  let results = (outs F32:$result);
  let assemblyFormat = "$power attr-dict";
}

def Lane_Log2Op : Lane_Op<"log2", [Pure]> {
  let summary = "An approximate logarithm";
  let arguments = (ins F32:$value);
  let results = (outs F32:$result);
  let assemblyFormat = "$value attr-dict";
}

// ---- Tensor cores: only on targets that have them, and run by all 32 lanes of a warp -----------

def Lane_PermuteOp : Lane_Op<"permute", [Pure]> {
  let summary = "Byte i is the word's byte that `selector`'s nibble i names, or zero for 4";
  let arguments = (ins I32:$word, I32:$selector);
  let results = (outs I32:$result);
  let assemblyFormat = "$word `,` $selector attr-dict";
}

def Lane_PermuteTwoOp : Lane_Op<"permute_two", [Pure]> {
  let summary = "Byte i is the one of the two words' eight that `selector`'s nibble i names";
  let arguments = (ins I32:$low, I32:$high, I32:$selector);
  let results = (outs I32:$result);
  let assemblyFormat = "$low `,` $high `,` $selector attr-dict";
}

def Lane_DotBytesOp : Lane_Op<"dot_bytes", [Pure]> {
  let summary = "Adds the products of two words' unsigned bytes to `addend`";
  let arguments = (ins I32:$a, I32:$b, I32:$addend);
  let results = (outs I32:$result);
  let assemblyFormat = "$a `,` $b `,` $addend attr-dict";
}

def Lane_WidenE4M3Op : Lane_Op<"widen_e4m3", [Pure]> {
  let summary = "The word's two low bytes, read as FP8, as a pair of fp16";
  let arguments = (ins I32:$word);
  let results = (outs I32:$result);
  let assemblyFormat = "$word attr-dict";
}

def Lane_PairAddOp : Lane_Op<"pair_add", [Pure]> {
  let summary = "Adds two pairs of fp16, keeping subnormals";
  let arguments = (ins I32:$lhs, I32:$rhs);
  let results = (outs I32:$result);
  let assemblyFormat = "$lhs `,` $rhs attr-dict";
}

def Lane_PairFmaOp : Lane_Op<"pair_fma", [Pure]> {
  let summary = "Multiplies two pairs of fp16 and adds a third, with one rounding";
  let arguments = (ins I32:$lhs, I32:$rhs, I32:$addend);
  let results = (outs I32:$result);
  let assemblyFormat = "$lhs `,` $rhs `,` $addend attr-dict";
}

def Lane_AndXorOp : Lane_Op<"and_xor", [Pure]> {
  let summary = "(word & mask) ^ bits, in one instruction even if the last two are constants";
  let arguments = (ins I32:$word, I32:$mask, I32:$bits);
  let results = (outs I32:$result);
  let assemblyFormat = "$word `,` $mask `,` $bits attr-dict";
}

def Lane_PairMaxOp : Lane_Op<"pair_max", [Pure]> {
  let summary = "For each half of two finite pairs, the larger magnitude. Its sign is sure only if neither is negative";
  let arguments = (ins Lane_Half:$element, I32:$lhs, I32:$rhs);
  let results = (outs I32:$result);
  let assemblyFormat = "$element $lhs `,` $rhs attr-dict";
}

def Lane_PairProductOp : Lane_Op<"pair_product", [Pure]> {
  let summary = "Multiplies two pairs; where `error` is set, gives what rounding took instead";
  let arguments = (ins Lane_Half:$element, I32:$lhs, I32:$rhs, I1:$error);
  let results = (outs I32:$result);
  let assemblyFormat = "$element $lhs `,` $rhs `,` $error attr-dict";
}

def Lane_MmaOp : Lane_Op<"mma", [NoMemoryEffect, AllTypesMatch<["c", "result"]>]> {
  let summary = "a (16x16, 4 pairs a lane) times b (16x8, 2 pairs a lane) plus c, as mma.m16n8k16";
  let arguments = (ins Lane_Half:$element, FixedVectorOfLengthAndType<[4], [I32]>:$a,
                       FixedVectorOfLengthAndType<[2], [I32]>:$b, Lane_Accumulator:$c);
  let results = (outs Lane_Accumulator:$result);
  let assemblyFormat = "$element $a `,` $b `,` $c attr-dict `:` type($a) `,` type($b) `,` type($c)";
}

def Lane_TransposeOp : Lane_Op<"transpose", [NoMemoryEffect]> {
  let summary = "Transposes an 8x8 matrix of which lane 4r + c holds row r, columns 2c and 2c + 1";
  let arguments = (ins I32:$pair);
  let results = (outs I32:$result);
  let assemblyFormat = "$pair attr-dict";
}

def Lane_AnyOp : Lane_Op<"any"> {
  let summary = "Whether the condition holds in any lane of the warp";
  let arguments = (ins I1:$condition);
  let results = (outs I1:$result);
  let assemblyFormat = "$condition attr-dict";
}

def Lane_AnyOfFirstWarpgroupOp : Lane_Op<"any_of_first_warpgroup"> {
  let summary = "A barrier for a thread block's first four warps, and their vote. CUDA only";
  let arguments = (ins I1:$condition);
  let results = (outs I1:$result);
  let assemblyFormat = "$condition attr-dict";
}

def Lane_AnyOfBlockOp : Lane_Op<"any_of_block"> {
  let summary = "A sync_block, and the vote of all the thread block's threads. CUDA only";
  let arguments = (ins I1:$condition);
  let results = (outs I1:$result);
  let assemblyFormat = "$condition attr-dict";
}

def Lane_SyncWarpOp : Lane_Op<"sync_warp"> {
  let summary = "A barrier for the warp that also orders its memory accesses";
  let assemblyFormat = "attr-dict";
}

def Lane_SyncSharedInWarpOp : Lane_Op<"sync_shared_in_warp"> {
  let summary = "A barrier for the warp that orders only shared memory";
  let assemblyFormat = "attr-dict";
}

// ---- Opaque matrices: only on targets that have them, and run by a whole subgroup ---------------
//
// No lane knows which elements it holds, so a matrix is no value of a lane. It lies in one of the
// subgroup's numbered slots, of which each kind of operand has its own. A and B are fp16, and sums
// are fp32. In shared memory, a row of A is contiguous, as is a column of B or of a sum.

def Lane_MatrixLoadOp : Lane_Op<"matrix_load"> {
  let summary = "Fills a slot from shared memory. The address and the stride are multiples of 16 bytes";
  let arguments = (ins Lane_Operand:$kind, I32Attr:$slot, I32:$address, I32Attr:$stride);
  let assemblyFormat = "$kind $slot `,` $address `stride` $stride attr-dict";
}

def Lane_MatrixStoreOp : Lane_Op<"matrix_store"> {
  let summary = "Stores a sum in the same way";
  let arguments = (ins I32Attr:$slot, I32:$address, I32Attr:$stride);
  let assemblyFormat = "$slot `,` $address `stride` $stride attr-dict";
}

def Lane_MatrixClearOp : Lane_Op<"matrix_clear"> {
  let summary = "Sets a sum to zeros";
  let arguments = (ins I32Attr:$slot);
  let assemblyFormat = "$slot attr-dict";
}

def Lane_MatrixMultiplyOp : Lane_Op<"matrix_multiply"> {
  let summary = "Adds the product of two operands to a sum";
  let arguments = (ins I32Attr:$slot, I32Attr:$a, I32Attr:$b);
  let assemblyFormat = "$slot `,` $a `,` $b attr-dict";
}

def Lane_MatrixScaleOp : Lane_Op<"matrix_scale"> {
  let summary = "Multiplies each element of a sum by the same element of another";
  let arguments = (ins I32Attr:$slot, I32Attr:$factors);
  let assemblyFormat = "$slot `,` $factors attr-dict";
}

// ---- Warpgroups: only on Hopper. A warpgroup is four neighbouring warps -------------------------
//
// The B operand lies in shared memory in rows of 16 bytes, each with 8 neighbouring numbers of one
// column. Row r of column c is (r * stride + c) * 16 bytes from the start.

def Lane_StoreMatricesOp : Lane_Op<"store_matrices", [MemoryEffects<[MemWrite]>]> {
  let summary = "Stores a warp's four 8x8 matrices; lane 8m + r gives the address of row r of matrix m";
  let arguments = (ins I32:$row, FixedVectorOfLengthAndType<[4], [I32]>:$matrices);
  let assemblyFormat = "$row `,` $matrices attr-dict `:` type($matrices)";
}

def Lane_SetRegistersOp : Lane_Op<"set_registers"> {
  let summary = "Changes how many registers a warpgroup's threads have; more are awaited from the others";
  let arguments = (ins I32Attr:$from, I32Attr:$to);
  let assemblyFormat = "$from `to` $to attr-dict";
}

def Lane_WarpgroupMmaOp : Lane_Op<"warpgroup_mma", [AttrSizedOperandSegments]> {
  let summary = "What `mma` would give for each 8 columns of `b`, summed over the fragments of `a`";
  let description = [{
    A whole warpgroup runs it, each warp with its own `a`. It returns when the result is there. An
    empty `c` stands for zeros. A `copy_fence` must have followed the stores to `b`.
  }];
  let arguments = (ins Lane_Half:$element, Variadic<I32>:$a, I32:$b, I32Attr:$stride,
                       Variadic<F32>:$c);
  let results = (outs Variadic<F32>:$sums);
  let assemblyFormat =
      "$element `[` $a `]` `,` $b `stride` $stride `,` `[` $c `]` attr-dict `:` type($sums)";
}

// ---- Page copies: only on targets that have them. An mbarrier is 8 bytes of shared memory -------

def Lane_MbarrierInitOp : Lane_Op<"mbarrier_init"> {
  let summary = "Makes an mbarrier whose phases each complete after `arrivals` arrivals";
  let arguments = (ins I32:$mbarrier, I32:$arrivals);
  let assemblyFormat = "$mbarrier `,` $arrivals attr-dict";
}

def Lane_MbarrierArriveOp : Lane_Op<"mbarrier_arrive"> {
  let summary = "Arrives once, and shows what came before to the threads that wait for this phase";
  let arguments = (ins I32:$mbarrier);
  let assemblyFormat = "$mbarrier attr-dict";
}

def Lane_MbarrierWaitOp : Lane_Op<"mbarrier_wait"> {
  let summary = "Waits until the mbarrier's phase of this parity is complete";
  let arguments = (ins I32:$mbarrier, I32:$parity);
  let assemblyFormat = "$mbarrier `,` $parity attr-dict";
}

def Lane_CopyFenceOp : Lane_Op<"copy_fence"> {
  let summary = "Orders the accesses to shared memory before it with later bulk copies and warpgroup_mma";
  let assemblyFormat = "attr-dict";
}

class Lane_BulkCopy<string mnemonic> : Lane_Op<mnemonic> {
  let arguments = (ins I32:$to, I64:$from, I32:$bytes, I32:$mbarrier);
  let assemblyFormat = "$to `,` $from `,` $bytes `,` $mbarrier attr-dict";
}

def Lane_CopyBulkOp : Lane_BulkCopy<"copy_bulk"> {
  let summary = "Starts a copy to shared memory, which arrives once on the mbarrier when it is done";
}

def Lane_CopyBulkOnceOp : Lane_BulkCopy<"copy_bulk_once"> {
  let summary = "The same, of bytes that should be the first to leave the device's cache";
}

def Lane_CopyAsyncOp : Lane_Op<"copy_async"> {
  let summary = "Starts a copy of 16 bytes to shared memory";
  let arguments = (ins I32:$to, I64:$from);
  let assemblyFormat = "$to `,` $from attr-dict";
}

def Lane_CopyArriveOp : Lane_Op<"copy_arrive"> {
  let summary = "Arrives once on the mbarrier when this lane's 16-byte copies so far are done";
  let arguments = (ins I32:$mbarrier);
  let assemblyFormat = "$mbarrier attr-dict";
}
