# One NPU core of a Rockchip RK3588. For another of Rockchip's chips, copy this file and change the platform and clock.
format_version: 1
opset: 19
channel_step: 16
width_step: 32
rknn: {platform: rk3588, clock_mhz: 1000}
