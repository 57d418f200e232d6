"""Names as the libraries' own sources and real traces spell them."""

import pytest

from stepscope.analysis.collectives.words import operation_of
from stepscope.trace.kernels import classify, communicates, family_of_operator
from stepscope.trace.sql import connect

COMMUNICATION = {
    "ncclDevKernel_AllGather_RING_LL(ncclDevKernelArgsStorage<4096ul>)": "all_gather",
    "ncclSymkDevKernel_AllReduce_AGxLL_R_sum_bf16(ncclSymkDevWorkArgs4K)": "all_reduce",
    "void rcclGenericKernel<2, false>(ncclDevComm*, channelMasks, ncclWork*)": "unknown",
    "mscclKernel_Sum_hip_bfloat16_LL_false(ncclDevComm*, mscclAlgo*, mscclWork*)": "unknown",
    "void deep_ep::intranode::dispatch<8, 768, 8192>(int4*, float*)": "all_to_all",
    "void deep_ep::internode_ll::combine<false, 7168, 9>(void*, void*)": "all_to_all",
    "void deep_ep::intranode::notify_dispatch<8>(int const*, int*)": "barrier",
    "void dpsk::ep::internode::cached_notify<false>(int, int)": "barrier",
    "void (anonymous namespace)::multimem_all_reduce_kernel<c10::BFloat16, 16>(c10::BFloat16*)": "all_reduce",
    "void (anonymous namespace)::two_shot_all_reduce_kernel_inplace<float, 16, 8>(float**)": "all_reduce",
    "void userbuffers_fp16_sum_inplace_gpu_rr_rs_oop<8>(int, int)": "reduce_scatter",
    "void userbuffers_fp16_sum_inplace_gpu_mc_ag<(int)8>(int, int)": "all_gather",
    "kuserbuffers_pushrecv(int, int, int, int, int*, int*)": "unknown",
    "void nvshmemi_proxy_rma_entrypoint(void*, void*)": "unknown",
    "c10d::nvshmem_extension::allToAllV(void*, void*, long*)": "all_to_all",
    "void vllm::cross_device_reduce_2stage<__nv_bfloat16, 8>(vllm::RankData*)": "all_reduce",
}

OTHERS = [
    ("void deep_ep::layout::get_dispatch_layout<256, 4, 8>(long const*)", "routing", None),
    ("void my_kernel<float>(ncclDevComm*, gemm_params)", "unknown", "fp32"),
    ("ampere_sgemm_128x64_nn", "products", "fp32"),
    ("volta_h884gemm_128x64_ldg8_nn", "products", "fp16"),
    ("ampere_bf16_s16816gemm_bf16_128x128_ldg8_f2f_stages_32x5_nn", "products", "bf16"),
    ("void cutlass::Kernel2<cutlass_80_tensorop_s1688gemm_64x256_16x4_tn_align4>(T1::Params)", "products", "tf32"),
    ("void cutlass::Kernel2<cutlass_80_simt_sgemm_128x64_8x5_nn_align1>(T1::Params)", "products", "fp32"),
    ("void cutlass::Kernel<cutlass_80_tensorop_d884gemm_64x32_16x4_nn_align1>(Params)", "products", "fp64"),
    ("sm90_xmma_gemm_e4m3bf16_e4m3f32_f32_tn_n_tilesize128x128x128", "products", "fp8"),
    ("cutlass3x_sm100_tensorop_s128x128x8gemm_f32_f32_f32_f32_f32_128x128x32_0_tnn_align4", "products", "tf32"),
    ("void at::native::detail::chunk_cat_cuda_kernel<float, c10::BFloat16>(char**)", "elementwise", "bf16"),
    ("nvjet_tst_192x208_64x4_1x1_h_bz_coopB_bias_TNT", "products", "bf16"),
    ("nvjet_hsh_128x256_64x4_2x1_v_bz_coopA_TNT", "products", "fp16"),
    ("nvjet_sm100_qqtst_128x256_128x6_2x1_2cta_v_bz_bias_TNT", "products", "fp8"),
    ("Cijk_Alik_Bljk_BBS_BH_Bias_HA_S_SAV_UserArgs_MT256x192x64", "products", "bf16"),
    ("Cijk_Ailk_Bljk_SB_MT64x64x16_MI16x16x4x1", "products", "fp32"),
    ("Cijk_Ailk_Bljk_S_MX_B_Bias_MT64x64x16", "products", "tf32"),
    ("void deep_gemm::sm90_fp8_gemm_1d2d_impl<0u, 7168u>(float*, int*)", "products", "fp8"),
    ("triton_tem_fused_addmm_3", "products", None),
    ("triton_tem_fused_flex_attention_backward_1", "attention", None),
    (
        "void cutlass::device_kernel<flash::enable_sm90_or_later<flash::FlashAttnFwdSm90<flash::CollectiveMainloop"
        "FwdSm90<(int)2, cutlass::gemm::GemmShape, cutlass::bfloat16_t, float> > > >(T1::Params)",
        "attention",
        "bf16",
    ),
    ("cudnn_generated_fort_native_sdpa_sm90_flash_fprop_wgmma_f16_knob_7", "attention", "fp16"),
    ("fmha_cutlassB_f32_aligned_64x64_k64_sm80(AttentionBackwardKernel<cutlass::arch::Sm80>)", "attention", "fp32"),
    ("aiter::fmha_bwd_hd128_bf16_causal_a32", "attention", "bf16"),
    ("chunk_gated_delta_rule_fwd_kernel_h_blockdim64", "attention", None),
    ("sm80_xmma_fprop_implicit_gemm_tf32f32_tf32f32_f32_nhwckrsc_nhwc", "convolution", "tf32"),
    ("volta_scudnn_128x64_relu_interior_nn_v1", "convolution", "fp32"),
    ("void transformer_engine::normalization::rmsnorm_fwd_tuned_kernel<Traits<__nv_bfloat16> >(P)", "norm", "bf16"),
    ("triton_red_fused_add_mean_mul_pow_rsqrt_0", "norm", None),
    ("triton_poi_fused_addmm_0", "elementwise", None),
    ("void at::native::vectorized_elementwise_kernel<4, conv_bias<c10::Half> >(int)", "elementwise", "fp16"),
    ("void convert<float>(gemm)", "unknown", "fp32"),
    ("fbgemm_gpu::permute<int>(int)", "indexing", None),
    ("void multi_tensor_apply_kernel<TensorListMetadata<4>, AdamFunctor<float> >(long)", "optimizer", "fp32"),
    ("void transformer_engine::cast_transpose_general_kernel<__nv_bfloat16, __nv_fp8_e4m3>(P)", "quantising", "fp8"),
    ("void moe_permute_kernel<__nv_bfloat16>(int*)", "routing", "bf16"),
]


def is_communication(names):
    with connect() as connection:
        query = f"SELECT {communicates()} FROM (SELECT unnest(?) AS name)"
        return [found for (found,) in connection.execute(query, [list(names)]).fetchall()]


def test_communication_is_known_whatever_the_library():
    assert all(is_communication(COMMUNICATION))
    assert not any(is_communication(name for name, _, _ in OTHERS))
    assert {name: operation_of(name) for name in COMMUNICATION} == COMMUNICATION


@pytest.mark.parametrize(("name", "family", "precision"), OTHERS, ids=[each[0][:40] for each in OTHERS])
def test_a_name_gives_its_family_and_precision(name, family, precision):
    assert classify(name)[:2] == (family, precision)


def test_only_kernels_that_compute_in_fp32_are_at_full_precision():
    slow = ["ampere_sgemm_128x64_nn", "fmha_cutlassF_f32_aligned_64x64_rf_sm80", "Cijk_Ailk_Bljk_SB_MT64x64x16"]
    others = [
        "void cudnn::ops::nchwToNhwcKernel<float, float, float>(P)",
        "void gemv2T_kernel_val<int, int, float, float>(P)",
        "void magma_sgemmEx_kernel<float, __half, __half>(int)",
        "sm90_xmma_gemm_f32f32_tf32f32_f32_tn_n",
    ]
    assert [classify(name).full_precision for name in slow + others] == [True] * 3 + [False] * 4


def test_only_an_operator_with_one_job_has_a_family():
    names = ["aten::addmm", "aten::convolution_backward", "flash_attn_3::fwd", "aten::native_layer_norm"]
    assert list(map(family_of_operator, names)) == ["products", "convolution", "attention", "norm"]
    assert not any(map(family_of_operator, ["_LayerNormLinear", "aten::copy_", "attention", "aten::_convert_weight"]))
